"""The bounds: the lowest and highest value that a valid input has."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from defend.errors import DefendError, require
from defend.threats.rows import PerFeature, extent, laid_over, per_feature, plain

Bounds = Any  # None, or (low, high): each a number, None for an open side, or one for each feature
UNIT = (0.0, 1.0)
_FAR = 1e15  # stands for an open side, where infinity would turn into NaN
_OPEN = 1e300  # stands for it in a stored list, since JSON has no infinity


def _finite(end: PerFeature) -> PerFeature:
    return end.double().clamp(-_OPEN, _OPEN) if isinstance(end, Tensor) else end


@dataclass(frozen=True, eq=False)
class Box:
    low: PerFeature = -math.inf
    high: PerFeature = math.inf

    @staticmethod
    def of(bounds: Bounds) -> Box:
        if bounds is None or isinstance(bounds, Box):
            return bounds or Box()
        try:
            low, high = bounds
        except (TypeError, ValueError) as error:
            raise DefendError(f"bounds must be (low, high) or None, not {bounds!r}.") from error
        low = per_feature(-math.inf if low is None else low, "The low bound")
        high = per_feature(math.inf if high is None else high, "The high bound")
        if isinstance(low, Tensor) or isinstance(high, Tensor):
            ends = [torch.as_tensor(end, dtype=torch.float64, device="cpu") for end in (low, high)]
            require(
                ends[0].shape == ends[1].shape or 0 in map(Tensor.dim, ends),
                "The low and the high bound must have the same shape.",
            )
            low, high = torch.broadcast_tensors(
                *(e.where(e.abs() < _OPEN, e * math.inf) for e in ends)
            )
        least, most = extent(high - low)
        require(least >= 0 and most > 0, f"bounds must be (low, high), not {bounds}.")
        return Box(low, high)

    @property
    def spec(self) -> Bounds:
        """As a file stores it."""
        ends = tuple(
            None if isinstance(end, float) and math.isinf(end) else plain(_finite(end))
            for end in (self.low, self.high)
        )
        return None if ends == (None, None) else ends

    @property
    def is_open(self) -> bool:
        """Whether it bounds nothing."""
        return not isinstance(self.low, Tensor) and (self.low, self.high) == (-math.inf, math.inf)

    @property
    def width(self) -> PerFeature:
        return self.high - self.low

    @property
    def pair(self) -> tuple[float, float] | None:
        """The two ends, if they are finite and the same for every feature."""
        low, high = self.low, self.high
        if isinstance(low, Tensor) or isinstance(high, Tensor) or high - low == math.inf:
            return None
        return low, high

    def fitted(self, x: Tensor) -> Box:
        """Ready for arithmetic with inputs like `x`."""
        return Box(laid_over(self.low, x, "bounds"), laid_over(self.high, x, "bounds"))

    def clip(self, x: Tensor) -> Tensor:
        return x if self.is_open else x.clamp(self.low, self.high)  # type: ignore[arg-type]

    def room(self, x: Tensor, sign: Tensor) -> Tensor:
        """How far each feature can go in the direction of `sign`."""
        down, up = self.low - x, self.high - x
        if self.pair is None:
            down, up = down.clamp_(min=-_FAR), up.clamp_(max=_FAR)
        return torch.maximum(down.mul_(sign), up.mul_(sign))

    def usable(self, gradient: Tensor, point: Tensor) -> Tensor:
        """`gradient` without the entries that push a feature against its bound."""
        if self.is_open:
            return gradient
        return self.room(point, gradient.sign()).clamp_min_(0).sign_().mul_(gradient)

    def check(self, x: Tensor) -> None:
        """Refuse inputs that are outside by more than their own rounding."""
        box = self.fitted(x)
        slack = 2 * max(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps)
        low, high = x.amin(0), x.amax(0)
        inside = (low + slack * low.abs() >= box.low) & (high - slack * high.abs() <= box.high)
        if not inside.all():
            raise DefendError(
                f"The inputs span [{float(low.min()):.4g}, {float(high.max()):.4g}], outside the "
                f"bounds {(self.pair and list(self.pair)) or 'that were given'}. If they are "
                "normalised, pass raw pixels and move the normalisation into the model, as in "
                "nn.Sequential(defend.Normalize(mean, std), model). Otherwise set bounds."
            )
