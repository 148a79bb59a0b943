"""Finding the shape of input that a model takes."""

import math
from contextlib import suppress

from torch import Tensor, nn

from defend.data.shapes import reshaped
from defend.errors import DefendError
from defend.models.shapes import Shape
from defend.targets.adapter import probe


def shape_for(model: nn.Module, x: Tensor) -> Shape:
    """The first form of `x` that the model accepts, for one that does not say what it takes."""
    own = tuple(x.shape[1:])
    others = [(4 - own[0], *own[1:]), own[1:]] if len(own) == 3 else [(1, *own)]
    for shape in (own, *others, (math.prod(own),)):
        with suppress(DefendError):
            probe(model, reshaped(x[:2], shape))
            return shape
    return own
