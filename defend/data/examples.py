"""One view of what users pass as data: a pair of tensors, a `Dataset` or a `DataLoader`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from defend.backends.checks import check_inputs, check_labels
from defend.errors import DefendError, require

Batch = tuple[Tensor, Tensor]
Data = Batch | Dataset[Any] | DataLoader[Any]
_MOST_HELD = 2 << 30  # bytes; a larger `Dataset` is read again in each pass


def spread(total: int, count: int) -> Tensor:
    """`count` evenly spread indices below `total`, or all of them."""
    count = min(count, total)
    return torch.arange(count, device="cpu") * total // count


@dataclass(frozen=True)
class Examples:
    """Checked, labelled inputs: held as tensors where that is the same thing, else streamed."""

    source: Data
    labels: Tensor
    sample: Tensor  # a few of the inputs

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> "Examples":
        """Held on `device`, if it fits there with room to spare."""
        if not isinstance(self.source, tuple) or self.source[0].nbytes > _MOST_HELD:
            return self
        x, y = self.source
        return Examples((x.to(device), y.to(device)), self.labels, self.sample)

    def batches(self, size: int, *, shuffle: bool = False) -> Iterator[Batch]:
        """Batches of `size`. A last single example joins the one before, for batch norm's sake."""
        sizes = [size] * (len(self) // size) + [len(self) % size] * (len(self) % size > 0)
        if len(sizes) > 1 and sizes[-1] == 1 < size:
            sizes[-2:] = [size + 1]
        if not isinstance(self.source, tuple):
            yield from _regrouped(_stream(self.source, shuffle=shuffle), sizes)
            return
        x, y = self.source
        if shuffle:
            for rows in torch.randperm(len(x), device=x.device).split(sizes):
                yield x.index_select(0, rows), y.index_select(0, rows)
        else:
            yield from zip(x.split(sizes), y.split(sizes), strict=True)

    def steps(self, size: int) -> int:
        """How many batches `batches(size)` gives."""
        return max(1, len(self) // size + (len(self) % size > 1))

    def take(self, count: int) -> Batch:
        """`count` evenly spread examples."""
        chosen = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        chosen[spread(len(self), count)] = True
        parts, start = [], 0
        for x, y in self.batches(1024):
            rows, start = chosen[start : start + len(x)], start + len(x)
            parts.append((x[rows], y[rows]))
        return joined(parts)


def joined(parts: list[Batch]) -> Batch:
    return torch.cat([x for x, _ in parts]), torch.cat([y for _, y in parts])


def _regrouped(stream: Iterable[Batch], sizes: list[int]) -> Iterator[Batch]:
    parts: list[Batch] = []
    batches, waiting = iter(stream), 0
    for size in sizes:
        while waiting < size:
            batch = next(batches, None)
            if batch is None:
                raise DefendError("The data gave fewer examples on this pass than on the first.")
            parts.append(batch)
            waiting += len(batch[0])
        x, y = parts[0] if len(parts) == 1 else joined(parts)
        yield x[:size], y[:size].long()
        parts, waiting = [(x[size:], y[size:])], waiting - size


def _pair(batch: Any) -> Batch:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    require(is_pair, "Data must be an (x, y) pair, or a Dataset or DataLoader of such pairs.")
    return batch[0], batch[1]


def _stream(data: Dataset[Any] | DataLoader[Any], *, shuffle: bool = False) -> Iterator[Batch]:
    if not isinstance(data, DataLoader):
        data = DataLoader(data, 256, shuffle=shuffle and not isinstance(data, IterableDataset))
    return map(_pair, data)


def _fixed_dataset(data: Dataset[Any] | DataLoader[Any]) -> Dataset[Any] | None:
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
    if isinstance(data, IterableDataset):
        return None
    count = len(data)  # type: ignore[arg-type]
    require(count, "The data is empty.")
    rows = spread(count, 64).tolist()
    try:
        first, again = (_pair(default_collate([data[i] for i in rows]))[0] for _ in range(2))
    except (TypeError, RuntimeError) as error:
        raise DefendError(f"The data set must give tensors of one shape: {error}") from error
    check_inputs(first, None)
    return data if first.equal(again) and first[0].nbytes * count <= _MOST_HELD else None


def examples(data: Data, bounds: tuple[float, float] | None) -> Examples:
    """Check all of `data`, in one pass."""
    with torch.random.fork_rng([]):
        if type(data) is TensorDataset:
            data = _pair(data.tensors)
        if isinstance(data, Dataset | DataLoader) and (fixed := _fixed_dataset(data)) is not None:
            data = joined(list(_stream(fixed)))
        labels = []
        for x, y in _stream(data) if isinstance(data, Dataset | DataLoader) else [_pair(data)]:
            check_inputs(x, bounds)
            check_labels(y, len(x), None)
            labels.append(y.to("cpu", torch.int64, copy=True))
    require(labels, "The data is empty.")
    source = data if isinstance(data, Dataset | DataLoader) else (x.detach(), y.to(x.device).long())
    return Examples(source, torch.cat(labels), x.detach()[spread(len(x), 4)])
