"""A user's `Dataset` or `DataLoader`, read in batches."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from defend.data.held import Batch, raw_bytes
from defend.data.splits import sample
from defend.data.tensors import as_inputs, as_labels, pair
from defend.errors import DefendError, require

Stream = Dataset[Any] | DataLoader[Any]
MOST_HELD = 2 << 30  # bytes; a larger `Dataset` is read again in each pass
_BATCH = 256


def batches(
    data: Stream, *, shuffle: bool = False, soft: bool = False, **feeding: Any
) -> Iterator[Batch]:
    """`feeding` holds keywords for the loader of a `Dataset`. A user's own loader keeps its own."""
    if not isinstance(data, DataLoader):
        options: dict[str, Any] = {"batch_size": _BATCH, "shuffle": shuffle} | feeding
        if isinstance(data, IterableDataset):  # each worker would give all of it
            options |= {"shuffle": False, "num_workers": 0, "multiprocessing_context": None}
        data = DataLoader(data, **options)
    for x, y in map(pair, data):
        x = as_inputs(x)
        yield x, as_labels(y, len(x), soft=soft)


def joined(parts: list[Batch]) -> Batch:
    """Where some labels are soft, all become so."""
    width = max(y.shape[1] if y.dim() == 2 else 0 for _, y in parts)
    labels = [
        torch.nn.functional.one_hot(y, width) if width and y.dim() == 1 else y for _, y in parts
    ]
    return torch.cat([x for x, _ in parts]), torch.cat(labels)


def regrouped(stream: Iterable[Batch], sizes: list[int]) -> Iterator[Batch]:
    parts: list[Batch] = []
    source, waiting = iter(stream), 0
    for size in sizes:
        while waiting < size:
            batch = next(source, None)
            if batch is None:
                raise DefendError("The data gave fewer examples on this pass than on the first.")
            parts.append(batch)
            waiting += len(batch[0])
        x, y = parts[0] if len(parts) == 1 else joined(parts)
        yield x[:size], y[:size]
        waiting -= size
        parts = [(x[size:], y[size:])] if waiting else []


def with_own_generator(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Random draws in the data then do not depend on those of training, so an epoch can resume."""
    state = torch.Generator().manual_seed(int(torch.randint(2**31, (), device="cpu"))).get_state()
    while True:
        with torch.random.fork_rng([]):
            torch.set_rng_state(state)
            batch, state = next(batches, None), torch.get_rng_state()
        if batch is None:
            return
        yield batch


def fixed_dataset(data: Stream) -> Dataset[Any] | None:
    """The data set to read once, unless that would lose a sampler or freeze an augmentation."""
    if isinstance(data, DataLoader):
        sampler = data.sampler
        whole = type(sampler) is SequentialSampler or (
            type(sampler) is RandomSampler and not sampler.replacement
        )
        plain = whole and data.batch_size and data.collate_fn is default_collate
        if not plain or len(sampler) != len(data.dataset):  # type: ignore[arg-type]
            return None
        data = data.dataset
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        return None
    require(len(data), "The data is empty.")
    rows = sample(len(data), 64).tolist()
    try:
        first, again = (default_collate([pair(data[i])[0] for i in rows]) for _ in range(2))
    except (TypeError, RuntimeError) as error:
        raise DefendError(f"The data set must give tensors of one shape: {error}") from error
    small = as_inputs(first)[0].nbytes * len(data) <= MOST_HELD
    return data if small and first.equal(again) else None


def in_order(data: Stream) -> tuple[Stream, list[Any] | None]:
    """One draw of a loader's sampler, in rising order on every pass; and the indices drawn."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return data, None
    if data.batch_sampler is None:  # the data set gives whole batches
        order: dict[str, Any] = {"sampler": sorted(data.sampler), "batch_size": None}
    elif data.batch_size is None:
        rows = sorted(index for batch in data.batch_sampler for index in batch)
        order = {"sampler": rows, "batch_size": _BATCH}
    else:
        order = {"sampler": sorted(data.sampler), "batch_size": data.batch_size}
    kept = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    ordered = DataLoader(data.dataset, **order, **{name: getattr(data, name) for name in kept})
    return ordered, order["sampler"] if order["batch_size"] else None


def digest(data: Stream) -> str | None:
    """Of the inputs and labels; of the labels alone if inputs are random; None if both are."""

    def hashed(part: Callable[[Batch], Iterable[torch.Tensor]], most: int | None) -> str:
        total = hashlib.sha256()
        for batch in islice(batches(in_order(data)[0], soft=True), most):
            for tensor in part(batch):
                total.update(raw_bytes(tensor))
        return total.hexdigest()

    parts: list[Callable[[Batch], Iterable[torch.Tensor]]] = [lambda b: b, lambda b: b[1:]]
    for part in parts:
        if hashed(part, 16) == hashed(part, 16):
            return hashed(part, None)
    return None
