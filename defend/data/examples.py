"""One view of what users pass as data: a pair of tensors, a `Dataset` or a `DataLoader`."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from defend.backends.backend import Backend
from defend.data import loaders
from defend.data.held import Batch, Held
from defend.data.loaders import Stream
from defend.data.splits import sample
from defend.data.tensors import as_inputs, as_labels, pair
from defend.errors import DefendError, require

Data = tuple[Any, Any] | Dataset[Any] | DataLoader[Any] | Held
_SAMPLE = 512  # digits, or as many values in larger inputs


@dataclass(frozen=True)
class Examples:
    """Checked, labelled inputs: held as tensors where that is the same thing, else streamed."""

    source: Held | Stream
    labels: Tensor  # class numbers, on the CPU
    sample: Tensor  # up to a few hundred of the inputs
    extremes: Tensor  # two rows: the least and the greatest value of each feature
    soft: bool  # whether batches may have rows of probabilities as their labels
    places: Tensor | None = None  # each example's index in the user's data set, under a sampler
    feeding: dict[str, Any] = field(default_factory=dict)  # keywords of a `Dataset`'s loader

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, backend: Backend) -> Examples:
        """Held on its device if it fits there with room to spare, or ready to stream there."""
        if not isinstance(self.source, Held):
            return replace(self, feeding=backend.feeding(self.sample))
        fits = self.source.values.nbytes <= loaders.MOST_HELD
        return replace(self, source=self.source.to(backend.device)) if fits else self

    def batches(self, size: int, *, shuffle: bool = False) -> Iterator[Batch]:
        """Batches of `size`. A last single example joins the one before, for batch norm's sake."""
        sizes = [size] * (len(self) // size) + [len(self) % size] * (len(self) % size > 0)
        if len(sizes) > 1 and sizes[-1] == 1 < size:
            sizes[-2:] = [size + 1]
        held = self.source
        if not isinstance(held, Held):
            # Batches that come at the right size are not copied, and so stay pinned.
            feeding = self.feeding and self.feeding | {"batch_size": size}
            stream = loaders.batches(held, shuffle=shuffle, soft=self.soft, **feeding)
            batches = loaders.regrouped(stream, sizes)
            yield from loaders.with_own_generator(batches) if shuffle else batches
            return
        order = torch.randperm if shuffle else torch.arange
        for rows in order(len(held), device=held.values.device).split(sizes):
            yield held.inputs(rows), held.labels.index_select(0, rows)

    def steps(self, size: int) -> int:
        """How many batches `batches(size)` gives."""
        return max(1, len(self) // size + (len(self) % size > 1))

    def take(self, count: int) -> Batch:
        """A fair sample of `count` examples."""
        chosen = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        chosen[sample(len(self), count)] = True
        parts, start = [], 0
        for x, y in self.batches(1024):
            rows, start = chosen[start : start + len(x)], start + len(x)
            parts.append((x[rows], y[rows]))
        return loaders.joined(parts)

    def digest(self) -> str | None:
        with torch.random.fork_rng([]):
            source = self.source
            return source.digest if isinstance(source, Held) else loaders.digest(source)


def _class_numbers(y: Tensor) -> Tensor:
    return (y if y.dim() == 1 else y.argmax(1)).cpu()


def _held(data: Data, soft: bool) -> Held | Stream:
    if isinstance(data, Held):
        return data
    require(
        not isinstance(data, str | Path), "Read named data or a file with defend.load_data first."
    )
    if type(data) is TensorDataset:
        data = pair(data.tensors)
    if isinstance(data, Dataset | DataLoader):
        if (fixed := loaders.fixed_dataset(data)) is None:
            return data
        data = loaders.joined(list(loaders.batches(fixed, soft=soft)))
    x = as_inputs(pair(data)[0])
    return Held(x, as_labels(pair(data)[1], len(x), soft=soft).to(x.device))


def _widened(extremes: Tensor | None, x: Tensor) -> Tensor:
    ends = torch.stack([x.amin(0), x.amax(0)])
    require(
        extremes is None or extremes.shape == ends.shape,
        "The data must give inputs of one shape.",
    )
    return ends if extremes is None else _widened(None, torch.cat([extremes, ends]))


def examples(data: Data, *, training: bool = False) -> Examples:
    """Read and check all of `data`, in one pass.

    For `training`, labels may be soft and a sampler draws anew in each epoch. Otherwise every
    pass gives the same examples in the same order.
    """
    with torch.random.fork_rng([]):
        source = _held(data, training)
        if isinstance(source, Held):
            count = max(4, min(_SAMPLE, _SAMPLE * 784 // source.values[0].numel()))
            few = source.inputs(sample(len(source), count).to(source.values.device))
            extremes = reduce(_widened, source.chunks(), _widened(None, few))
            return Examples(source, _class_numbers(source.labels), few, extremes, training)
        source, drawn = (source, None) if training else loaders.in_order(source)
        # Small tensors kept between large freed ones would pin the heap, and memory would grow.
        labels, ends = array("q"), None
        for x, y in loaders.batches(source):
            few = x[:_SAMPLE].clone() if ends is None else few
            ends = _widened(ends, x)
            labels.extend(y.tolist())
    if ends is None:
        raise DefendError("The data is empty.")
    # A collate function may drop or add examples, and then the indices name none of them.
    is_place = (
        drawn and len(drawn) == len(labels) and isinstance(drawn[0], int | np.integer | Tensor)
    )
    places = torch.from_numpy(np.array(drawn, np.int64)) if is_place else None
    return Examples(source, torch.from_numpy(np.array(labels)), few, ends, training, places)
