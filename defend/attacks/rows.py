"""Per-image state from which finished images are dropped."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from defend.backends.backend import Backend
from defend.threats.rows import per_image


@dataclass
class Rows:
    """A dataclass of tensors that each have one row for every image."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def keep(self, mask: Tensor) -> Self:
        return self.at(mask.nonzero()[:, 0])

    def at(self, rows: Tensor) -> Self:
        """Only these rows, which are in rising order."""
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


class Chosen:
    """The rows in which `mask` holds, for work that only they need.

    A CPU picks them out. An accelerator would have to stop in order to count them, so it works
    on all the rows, and keeps the results of the chosen ones. Choosing none is false on a CPU.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self._rows = mask.nonzero()[:, 0] if Backend(mask.device).reads_freely else None

    def __bool__(self) -> bool:
        return self._rows is None or len(self._rows) > 0

    def of[T: Tensor | Rows](self, whole: T) -> T:
        if self._rows is None or len(self._rows) == len(whole):
            return whole
        return whole.at(self._rows) if isinstance(whole, Rows) else whole[self._rows]  # type: ignore[return-value]

    def put(self, into: Tensor, values: Tensor, places: Tensor | None = None) -> None:
        """Write `values`, whose rows are those that `of` gives. `places` maps rows to `into`'s."""
        if self._rows is not None:
            into[self._rows if places is None else places[self._rows]] = values
        elif places is None:
            torch.where(per_image(self.mask, into), values, into, out=into)
        else:
            into[places] = values.where(per_image(self.mask, values), into[places])

    def copy(self, into: Tensor, whole: Tensor, places: Tensor | None = None) -> None:
        self.put(into, self.of(whole), places)
