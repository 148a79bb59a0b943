"""Inputs in the shape that a model takes."""

import math

from torch import Tensor

from defend.errors import DefendError
from defend.models.shapes import Shape


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`x` flattened, folded, or turned between grey and colour. Nothing is resampled."""
    own = tuple(x.shape[1:])
    if own == shape:
        return x
    if math.prod(own) == math.prod(shape) and (len(own) != len(shape) or len(own) == 1):
        return x.reshape(-1, *shape)
    if len(own) == len(shape) == 3 and own[1:] == shape[1:] and {own[0], shape[0]} == {1, 3}:
        if own[0] == 1:
            return x.repeat(1, 3, 1, 1)
        red, green, blue = x[:, :1], x[:, 1:2], x[:, 2:]
        return green + 0.299 * (red - green) + 0.114 * (blue - green)  # ITU-R 601 luma
    raise DefendError(f"The model takes inputs of shape {shape}, but these have shape {own}.")
