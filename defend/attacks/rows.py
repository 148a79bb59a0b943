"""Per-image state from which finished images are dropped."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor


@dataclass
class Rows:
    """A dataclass of tensors that each have one row for every image."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def keep(self, mask: Tensor) -> Self:
        rows = mask.nonzero()[:, 0]
        if len(rows) == len(self):
            return self
        return type(self)(*(getattr(self, f.name).index_select(0, rows) for f in fields(self)))

    def first(self, count: int) -> Self:
        return type(self)(*(getattr(self, f.name)[:count] for f in fields(self)))

    def room_for(self, count: int) -> Self:
        """Space on the CPU for `count` rows like these."""
        own = (getattr(self, f.name) for f in fields(self))
        return type(self)(*(t.new_empty(count, *t.shape[1:], device="cpu") for t in own))

    def put(self, rows: slice, part: Self) -> None:
        for f in fields(self):
            getattr(self, f.name)[rows] = getattr(part, f.name)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass
class Search(Rows):
    """Images `x` whose search has reached `point`. `index` is each one's row at the start."""

    index: Tensor
    x: Tensor
    y: Tensor
    point: Tensor
