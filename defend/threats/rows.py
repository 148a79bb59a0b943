"""Arithmetic on batches, which have one input in each row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from defend.errors import DefendError

PerFeature = float | Tensor  # one number for all features, or one for each


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def largest(v: Tensor) -> Tensor:
    return v.flatten(1).abs().amax(1)


def rescaled(v: Tensor) -> tuple[Tensor, Tensor]:
    """Each row over its largest entry, and that entry, so that squaring cannot underflow."""
    scale = largest(v).clamp_min(torch.finfo(v.dtype).tiny)
    return v / per_image(scale, v), scale


def uniform(x: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Noise in [−1, 1), shaped like `x`."""
    return torch.empty_like(x).uniform_(-1, 1, generator=generator)


def per_feature(values: Any, name: str) -> PerFeature:
    """From a number, a sequence, an array or a tensor."""
    try:
        if isinstance(values, int | float):
            return float(values)
        if isinstance(values, Sequence):
            values = [v.tolist() if isinstance(v, Tensor) else v for v in values]
        found = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DefendError(f"{name} must be a number, or one for each feature: {error}") from error
    return float(found) if found.numel() == 1 else found


def laid_over(values: PerFeature, x: Tensor, name: str) -> PerFeature:
    """`values` in the shape of one input of `x`. A list as long as the channels is theirs."""
    if not isinstance(values, Tensor):
        return values
    shape = x.shape[1:]
    if values.numel() == math.prod(shape) and 1 in (values.dim(), len(shape)):
        values = values.reshape(shape)
    elif values.shape == shape[:1] and (len(shape) > 2 or shape[0] != shape[-1]):
        values = per_image(values, x[0])
    try:
        return values.to(x).expand(1, *shape)[0]
    except RuntimeError as error:
        sizes = f"{tuple(values.shape)}, which does not fit inputs of shape {tuple(shape)}"
        raise DefendError(f"{name} has the shape {sizes}.") from error


def extent(values: PerFeature) -> tuple[float, float]:
    """The least and the greatest."""
    if isinstance(values, Tensor):
        return float(values.min()), float(values.max())
    return values, values


def plain(values: PerFeature) -> Any:
    """As a number or as nested tuples."""

    def tuples(value: Any) -> Any:
        return tuple(map(tuples, value)) if isinstance(value, list) else value

    return tuples(values.tolist()) if isinstance(values, Tensor) else values
