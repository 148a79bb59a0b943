"""Layers that torch lacks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.errors import require


class Threshold(nn.Module):
    """A learnt soft threshold on each pixel: sigmoid(gain · (x − level)).

    L∞-robust MNIST networks learn to threshold their input, slowly; this starts them there. It
    is strictly increasing, so the sign of the input gradient passes through unchanged, and
    interval bounds through it are exact.
    """

    def __init__(self, gain: float = 20.0) -> None:
        super().__init__()
        require(0 < gain < math.inf, f"gain must be positive, not {gain}.")
        self.log_gain = nn.Parameter(torch.tensor(math.log(gain)))
        self.level = nn.Parameter(torch.tensor(0.5))

    def forward(self, x: Tensor) -> Tensor:
        # Any steeper, and a float32 sigmoid could round to 1 and hide the gradient.
        steepest = 12 / (0.5 + (self.level.detach() - 0.5).abs())
        return torch.sigmoid(torch.minimum(self.log_gain.exp(), steepest) * (x - self.level))


class Contrast(nn.Module):
    """Stretch the pixels from `low` to `high` over 0 to 1, and flatten those outside.

    Against changes of ε, take ε and 1 − ε. Black and white pixels then cannot be moved, and unlike
    a `Threshold` it keeps the greys apart. A faint slope is left on the flat parts, so the sign of
    the input gradient passes through.
    """

    def __init__(self, low: float = 0.3, high: float = 0.7) -> None:
        super().__init__()
        require(-math.inf < low < high < math.inf, f"low must be below high: {low}, {high}.")
        self.low, self.high = low, high

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.low) * (1 / (self.high - self.low))).clamp(0, 1) + 1e-3 * x


class Residual(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, input: Tensor) -> Tensor:
        change = input
        for layer in self:
            change = layer(change)
        return input + change


class Normalize(nn.Module):
    """(x − mean) / std for each channel, inside the model so that ε stays in pixel units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        finite = np.isfinite(mean).all() and np.isfinite(std).all()
        require(finite and np.min(std) > 0, f"mean and std must be finite, std positive: {std}.")
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).reshape(-1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).reshape(-1))

    def forward(self, x: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 2)
        return (x - self.mean.view(shape)) / self.std.view(shape)


class Maxout(nn.Module):
    """The largest of `pieces` inputs for each unit: (N, pieces · units) → (N, units)."""

    def __init__(self, pieces: int) -> None:
        super().__init__()
        self.pieces = pieces

    def forward(self, x: Tensor) -> Tensor:
        # As one channels-last image, pooling is vectorised over units: three times `amax`'s speed.
        image = x.reshape(1, x.shape[0], self.pieces, -1).permute(0, 3, 1, 2)
        return F.max_pool2d(image, (1, self.pieces)).permute(0, 2, 3, 1).reshape(x.shape[0], -1)


class TrainingOnly(nn.Sequential):
    """Layers that eval mode skips."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            for layer in self:
                input = layer(input)
        return input
