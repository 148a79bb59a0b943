"""Examples in memory, in the compact form that their file had."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]
_CHUNK_VALUES = 1 << 20


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class Held:
    """Parts share `values`, and only a batch at a time is decoded, so no step copies the data."""

    values: Tensor
    labels: Tensor
    rows: Tensor | None = None  # of `values`, one for each label; None for all
    decoding: tuple[Callable[[Tensor], Tensor], ...] = ()
    made_from: str | None = None  # stands in for the digest of values that are computed

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, rows: Tensor | slice) -> Tensor:
        rows = rows if self.rows is None else self.rows[rows]
        x = self.values[rows] if isinstance(rows, slice) else self.values.index_select(0, rows)
        for step in self.decoding:
            x = step(x)
        return x

    def part(self, rows: Tensor) -> Held:
        own = rows if self.rows is None else self.rows[rows]
        return replace(self, labels=self.labels[rows], rows=own)

    def then(self, step: Callable[[Tensor], Tensor]) -> Held:
        return replace(self, decoding=(*self.decoding, step))

    def to(self, device: torch.device) -> Held:
        values, labels = self.values.to(device), self.labels.to(device)
        rows = None if self.rows is None else self.rows.to(device)
        return replace(self, values=values, labels=labels, rows=rows)

    def chunks(self) -> Iterator[Tensor]:
        size = max(1, _CHUNK_VALUES // self.values[0].numel())
        return (self.inputs(slice(start, start + size)) for start in range(0, len(self), size))

    def tensors(self) -> Batch:
        return self.inputs(slice(None)), self.labels

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the decoded inputs and then the labels."""
        if self.made_from:
            return self.made_from
        hashed = hashlib.sha256()
        for chunk in self.chunks():
            hashed.update(raw_bytes(chunk))
        hashed.update(raw_bytes(self.labels))
        return hashed.hexdigest()
