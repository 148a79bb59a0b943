"""A convolutional network that is described layer by layer."""

from typing import Literal, Required, TypedDict

import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.errors import require
from defend.models.layers import Contrast, Residual, Threshold
from defend.models.shapes import Shape, width_of

_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}
_SPARSE_INPUTS = 4
_POOLS = {"max": nn.MaxPool2d, "average": nn.AvgPool2d}


@pydantic.with_config(pydantic.ConfigDict(extra="forbid"))
class Convolution(TypedDict, total=False):
    channels: Required[pydantic.PositiveInt]
    kernel: pydantic.PositiveInt  # 3
    stride: pydantic.PositiveInt  # 1
    padding: pydantic.NonNegativeInt  # 0
    pool: Literal["max", "average"]  # over 2×2, after the activation
    blocks: pydantic.NonNegativeInt  # residual ones, after the pooling


_SMALL: tuple[Convolution, ...] = (
    {"channels": 16, "kernel": 5, "stride": 2, "padding": 2},
    {"channels": 32, "pool": "average"},
    {"channels": 64},
)


def _thin_out(rows: Tensor) -> None:
    """Leave a few weights in each row, and scale the row to length 1."""
    kept = torch.rand_like(rows).topk(min(_SPARSE_INPUTS, rows.shape[1])).indices
    rows.zero_().scatter_(1, kept, F.normalize(torch.randn_like(kept, dtype=rows.dtype)))


def _block(channels: int, between: list[nn.Module]) -> Residual:
    """It starts as the identity, so that a deep network trains like a shallow one at first."""
    first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
    nn.init.zeros_(second.weight)
    return Residual(first, *between, second)


def convnet(
    shape: Shape,
    classes: int,
    *,
    convolutions: tuple[Convolution, ...] = _SMALL,
    hidden: tuple[int, ...] = (128,),
    activation: Literal["relu", "silu"] = "silu",
    threshold: bool = False,
    gain: float | None = None,
    contrast: tuple[float, float] | None = None,
    batch_norm: bool = False,
    sparse: bool = False,
) -> nn.Sequential:
    """Any stack of convolutions, and then fully connected layers of the `hidden` widths.

    Each convolution is a table with `channels`, and if you like `kernel` (3), `stride` (1),
    `padding` (0), `pool` (`max` or `average`) and a number of residual `blocks` to follow it. The
    default network is smooth, so that one gradient says more about all the inputs near an image.
    In front can stand a `threshold`, which a `gain` holds at that steepness, or a `Contrast` layer
    with the two levels in `contrast`. With `sparse`, each hidden unit starts with only four
    inputs, so that interval bounds start tight; train such a network with `powerprop`.
    """
    require(min(hidden, default=1) >= 1, "Every layer needs a width of at least 1.")
    require(threshold or gain is None, "gain needs threshold = true.")
    require(not (threshold and contrast), "Choose either threshold or contrast.")
    model, before, bend = nn.Sequential(), shape[0], _ACTIVATIONS[activation]
    if threshold:
        model.append(Threshold() if gain is None else Threshold(gain).requires_grad_(False))
    if contrast:
        model.append(Contrast(*contrast))

    def bent(channels: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(channels)] * batch_norm + [bend()]

    for layer in convolutions:
        sizes = layer.get("kernel", 3), layer.get("stride", 1), layer.get("padding", 0)
        model.extend([nn.Conv2d(before, before := layer["channels"], *sizes), *bent(before)])
        model.extend([_POOLS[layer["pool"]](2)] if "pool" in layer else [])
        model.extend(_block(before, bent(before)) for _ in range(layer.get("blocks", 0)))
    before = width_of(model, shape)
    model.append(nn.Flatten())
    for width in hidden:
        model.extend([nn.Linear(before, before := width)] + [nn.BatchNorm1d(width)] * batch_norm)
        model.append(bend())
    for part in model if sparse else ():
        if isinstance(part, nn.Conv2d | nn.Linear):
            _thin_out(part.weight.detach().flatten(1))
    return model.append(nn.Linear(before, classes))
