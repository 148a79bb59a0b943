"""The interface of a threat, and what the balls of all norms share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from defend.errors import require
from defend.threats.box import UNIT, Bounds, Box
from defend.threats.rows import PerFeature, extent, laid_over, per_feature, plain, rescaled

Generator = torch.Generator | None


class Threat(ABC):
    """The inputs that an attacker may choose from: near a clean input, and inside the bounds.

    Methods take batches, and `x` is always the clean one. A threat never changes: each method
    that alters it returns a new one.
    """

    size: float  # the budget as one number; curves and step sizes are in its units
    symbol: str
    is_box = False  # whether each feature has its own budget, whatever the others use
    bounds: Box | None = None  # None until they are given, or taken from a model or an objective

    @property
    def box(self) -> Box:
        return self.bounds or Box(*UNIT)

    @property
    @abstractmethod
    def members(self) -> Sequence[Ball]:
        """Its balls, each in one norm."""

    @property
    @abstractmethod
    def spec(self) -> Any:
        """The budget as a recipe writes it."""

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """With its budget times `factor`."""

    @abstractmethod
    def resized(self, size: float) -> Self:
        """With its budget scaled to this `size`."""

    @abstractmethod
    def within(self, bounds: Bounds) -> Self:
        """With these bounds."""

    @abstractmethod
    def fitted(self, x: Tensor) -> Self:
        """With its values for each feature in the shape, dtype and device of inputs like `x`."""

    @abstractmethod
    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        """The least `size` at which each point is allowed."""

    @abstractmethod
    def project(self, point: Tensor, x: Tensor) -> Tensor:
        """The nearest allowed point."""

    @abstractmethod
    def sample(self, x: Tensor, generator: Generator = None) -> Tensor:
        """A random allowed point."""

    def corners(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The lowest and highest allowed point, if all that lies between is allowed too."""
        return None

    def drawn(self) -> Self:
        """With only one of its members, chosen by the global generator."""
        return self

    def unit(self, member: Ball) -> float:
        """The member's size when this threat's is 1."""
        return 1.0

    def _with(self, **changes: Any) -> Self:
        changed = copy(self)
        vars(changed).update(changes)
        return changed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Threat) and (self.spec, self.box.spec) == (
            other.spec,
            other.box.spec,
        )

    def __hash__(self) -> int:
        return hash(repr(self))


class Ball(Threat):
    """The points within `eps` of a clean input, in one norm."""

    name: ClassVar[str]
    refine: ClassVar[int]  # how many slides along a decision boundary settle a distance
    plan: ClassVar[str]  # which of the audit's plans suits its shape
    reach: ClassVar[float]  # in budgets, the ball that a narrowing search begins in
    stride: ClassVar[float] = 2.0  # a search's first step, in budgets

    def __init__(self, eps: Any) -> None:
        self.eps: PerFeature = per_feature(eps, "eps")
        least, self.size = extent(self.eps)
        require(
            0 <= least <= self.size < math.inf,
            f"eps must be a finite number, at least 0, not {eps}.",
        )
        require(
            self.is_box or not isinstance(self.eps, Tensor),
            f"An {self.symbol} budget is one number. Only L∞ has one for each feature.",
        )

    @property
    def members(self) -> Sequence[Ball]:
        return (self,)

    @property
    def spec(self) -> Any:
        return {self.name: plain(self.eps)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({plain(self.eps)})"

    def scaled(self, factor: float) -> Self:
        return self._with(eps=self.eps * factor, size=self.size * factor)

    def resized(self, size: float) -> Self:
        uneven = isinstance(self.eps, Tensor) and self.size > 0
        return self._with(eps=self.eps * (size / self.size) if uneven else size, size=size)

    def within(self, bounds: Bounds) -> Self:
        return self._with(bounds=Box.of(bounds))

    def fitted(self, x: Tensor) -> Self:
        return self._with(eps=laid_over(self.eps, x, "eps"), bounds=self.box.fitted(x))

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return self.length(point - x)

    def steepest(self, gradient: Tensor, point: Tensor) -> Tensor:
        """A step of length 1 up `gradient`, which spends nothing on pushing against a bound."""
        return self.direction(self.box.usable(gradient, point))

    def step(self, point: Tensor, gradient: Tensor, size: float | Tensor, x: Tensor) -> Tensor:
        """One step of projected ascent. `size` is a number, or shaped to give one to each row."""
        direction = self.steepest(gradient, point)
        if isinstance(size, Tensor):
            return self.project(point.addcmul(direction, size), x)
        return self.project(point.add(direction, alpha=size), x)

    def slope(self, gradient: Tensor) -> Tensor:
        """The most that a step of length 1 gains along `gradient`: its dual norm."""
        unit, scale = rescaled(gradient)
        return scale * self._dual(unit.flatten(1))

    def enclosure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value that each feature can take."""
        return self.box.clip(x - self.eps), self.box.clip(x + self.eps)

    def from_enclosure(self, point: Tensor, x: Tensor) -> Tensor:
        """`project`, for a point that is known to lie inside the `enclosure`."""
        return self.project(point, x)

    def retract(self, point: Tensor, x: Tensor, radius: Tensor) -> Tensor:
        """A point inside the bounds, toward which to go `radius` from `x` in place of `point`."""
        return self.box.clip(point)

    def _parts(self, v: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As rows: the sign and size of each entry of `v`, and the room from `x` that way."""
        sign = v.sign()
        return sign.flatten(1), v.abs().flatten(1), self.box.room(x, sign).relu_().flatten(1)

    def _moved(self, x: Tensor, change: Tensor) -> Tensor:
        return self.box.clip(x + change.view_as(x))

    @abstractmethod
    def length(self, v: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def _dual(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """A step of length 1 up `gradient`, whatever the bounds; zero where it is zero."""

    @abstractmethod
    def furthest(self, gradient: Tensor, x: Tensor) -> Tensor:
        """The allowed point that lies furthest along `gradient`. In L∞ this is FGSM."""

    @abstractmethod
    def shortest_step(self, x: Tensor, w: Tensor, rise: Tensor, *, exact: bool = False) -> Tensor:
        """The shortest r with w·r = rise and x + r inside the bounds; `x` and `w` are (N, D).

        Where the bounds keep that plane out of reach, the step goes as far as it can. Unless it
        is to be `exact`, it may fall a little short, which is quicker.
        """

    @abstractmethod
    def trusted_step(self, step: int, features: int) -> float:
        """How far a model may be taken as linear in DeepFool's `step`, as a share of the range."""

    @abstractmethod
    def patch_side(self, x: Tensor) -> float:
        """The longest side, as a share of an image's, of a patch that the budget can repaint."""
