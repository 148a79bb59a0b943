"""The sizes that flow through a network."""

import math

import numpy as np
from torch import nn

from defend.errors import require

Shape = tuple[int, ...]


def width_of(model: nn.Sequential, shape: Shape) -> int:
    """How many values `model` gives for one input. Running it on `meta` costs a second."""
    channels, *sides = shape
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
            size, stride, pad = (
                np.asarray(n).max() for n in (layer.kernel_size, layer.stride, layer.padding)
            )
            sides = [int(side + 2 * pad - size) // int(stride) + 1 for side in sides]
            channels = getattr(layer, "out_channels", channels)
            require(
                len(sides) == 2 and min(sides) > 0,
                f"This model's convolutions need larger images (C, H, W), not inputs of {shape}.",
            )
    return math.prod([channels, *sides])
