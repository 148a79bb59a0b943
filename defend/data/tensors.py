"""Inputs and labels as people pass them in Python, checked and made into tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from defend.errors import DefendError, require

_INPUT_KEYS = ("x", "image", "images", "img", "input", "inputs", "pixel_values", "features", "data")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets", "class")


def _tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        array = np.require(values, requirements=["C", "W", "E"])
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = type(values).__name__
        raise DefendError(f"{what} must be a tensor or an array of numbers, not {kind}.") from error


def as_inputs(values: Any) -> Tensor:
    """A batch (N, ...) of finite floats."""
    x = _tensor(values, "Inputs").detach()
    require(x.dim() >= 2, f"Inputs must be a batch (N, ...), not of shape {tuple(x.shape)}.")
    require(x.numel() > 0, "The data is empty.")
    require(x.is_floating_point(), f"Inputs must be floats, not {x.dtype}. For 0-255, use x / 255.")
    ends = map(float, torch.aminmax(x))
    require(all(map(math.isfinite, ends)), "The inputs hold NaN or infinite values.")
    return x


def as_labels(values: Any, count: int, *, soft: bool = False) -> Tensor:
    """Class numbers (N,), from a row, a column, one number for all, or one-hot rows.

    With `soft`, other rows of probabilities (N, classes) stay as they are.
    """
    y = _tensor(values, "Labels").detach()
    y = y.expand(count) if y.dim() == 0 else y
    y = y[:, 0] if y.shape[1:] == (1,) else y
    require(
        y.dim() <= 2 and len(y) == count,
        f"Expected one class number for each of {count} inputs, not shape {tuple(y.shape)}.",
    )
    if y.dim() == 2:
        y = y.to(torch.promote_types(y.dtype, torch.float32))
        require(
            y.min() >= 0 and (y.sum(1) - 1).abs().max() < 1e-2,
            f"Labels of shape {tuple(y.shape)} must be one-hot, or probabilities that sum to 1.",
        )
        return y if soft and y.amax(1).min() < 1 else y.argmax(1)
    require(not y.is_floating_point() or y.eq(y.round()).all(), "Labels must be whole numbers.")
    y = y.long()
    require(y.min() >= 0, f"Labels are class numbers from 0, but one is {int(y.min())}.")
    return y


def check_classes(y: Tensor, classes: int) -> None:
    high = int(y.max()) if y.dim() == 1 else y.shape[1] - 1
    require(high < classes, f"A label is {high}, but the model's classes are 0 to {classes - 1}.")


def pair(batch: Any) -> tuple[Any, Any]:
    """The inputs and labels of a batch or an example. Further fields are left out."""
    if isinstance(batch, Mapping):
        keys = {str(key).lower(): key for key in batch}
        found = [[keys[n] for n in names if n in keys] for names in (_INPUT_KEYS, _LABEL_KEYS)]
        require(all(found), f"A batch has the keys {', '.join(keys)}. Name two of them x and y.")
        return batch[found[0][0]], batch[found[1][0]]
    require(
        isinstance(batch, tuple | list) and len(batch) >= 2,
        "Data must be an (x, y) pair, or a Dataset or DataLoader of such pairs.",
    )
    return batch[0], batch[1]
