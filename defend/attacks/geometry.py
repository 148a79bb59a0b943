"""Norm balls and the box of valid inputs. Tensors are batches, with one image in each row."""

import math

import torch
from torch import Tensor

from defend.errors import require

Bounds = tuple[float, float] | None
UNIT: Bounds = (0.0, 1.0)


def check_norm(norm: float | str) -> float:
    require(norm in (2, math.inf, "inf"), f"norm must be 2 or inf, not {norm!r}.")
    return float(norm)


def check_eps(eps: float, bounds: Bounds, norm: float = math.inf) -> None:
    require(0 <= eps < math.inf, f"eps must be a finite number, at least 0, not {eps}.")
    if bounds is not None and norm == math.inf:
        require(
            eps <= bounds[1] - bounds[0],
            f"eps = {eps:g} is wider than the inputs' range {list(bounds)}. "
            f"If it counts 8-bit levels, write {eps:g}/255.",
        )


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def length(v: Tensor, norm: float) -> Tensor:
    flat = v.flatten(1)
    return flat.abs().amax(1) if norm == math.inf else flat.norm(dim=1)


def rescaled(v: Tensor) -> tuple[Tensor, Tensor]:
    """Each row over its largest entry, and that entry, so that squaring cannot underflow."""
    scale = length(v, math.inf).clamp_min(torch.finfo(v.dtype).tiny)
    return v / per_image(scale, v), scale


def steepest(gradient: Tensor, norm: float) -> Tensor:
    """The unit step in `norm` that raises the loss most; zero where there is no gradient."""
    if norm == math.inf:
        return gradient.sign()
    unit, _ = rescaled(gradient)
    return unit / per_image(length(unit, 2).clamp_min(1e-12), unit)


def clip(x: Tensor, bounds: Bounds) -> Tensor:
    return x if bounds is None else x.clamp(*bounds)


def box(x: Tensor, eps: float, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """The lowest and highest valid inputs within `eps` of `x` in L∞."""
    return clip(x - eps, bounds), clip(x + eps, bounds)


def project(point: Tensor, x: Tensor, eps: float, norm: float, bounds: Bounds) -> Tensor:
    """Bring `point` inside the bounds and within `eps` of `x`."""
    if norm == math.inf:
        return point.clamp(*box(x, eps, bounds))
    delta = point - x
    shrink = (eps / length(delta, 2).clamp_min(1e-12)).clamp(max=1)
    return clip(x + delta * per_image(shrink, x), bounds)


def uniform(x: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Noise in [−1, 1), shaped like `x`."""
    return torch.empty_like(x).uniform_(-1, 1, generator=generator)
