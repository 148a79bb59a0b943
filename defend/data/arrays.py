"""From the arrays that files hold to inputs and labels."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from defend.errors import DefendError, require

Array = NDArray[Any]
Raw = tuple[Array, Array]  # values and labels, as the file has them
MOST_VALUES = 2**30


def check_size(path: Path, shape: Sequence[int]) -> None:
    count = math.prod(shape)
    require(
        count <= MOST_VALUES,
        f"{path} claims {count:,} values; the limit is {MOST_VALUES:,}. "
        "Pass larger data to defend.fit or defend.evaluate as a Dataset.",
    )


def _is_pixels(x: Array) -> bool:
    """Whole numbers from 0 to 255. Small counts are features, unless they are stored as images."""
    least_peak = 2 if x.dtype == np.uint8 and x.ndim > 2 else 128
    whole = x.dtype.kind != "f" or np.array_equal(x, x.round())
    return bool(x.min() >= 0 and least_peak <= x.max() <= 255 and whole)


def inputs(path: Path, x: Array, bounds: tuple[float, float] | None) -> Tensor:
    """Float32 feature vectors (N, F) or images (N, C, H, W). 0-255 pixels are scaled to fit."""
    require(x.size, f"{path} is empty.")
    require(x.dtype.kind in "biuf", f"{path} holds values of type {x.dtype}, not numbers.")
    require(2 <= x.ndim <= 4, f"{path} holds an array of shape {x.shape}, not a row per example.")
    if x.dtype.kind == "f" and not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        first = finite.argmin() + 1
        raise DefendError(f"{path} holds NaN or infinite values, first in example {first}.")
    unit = bounds == (0, 1)
    scaled = (unit or x.ndim > 2) and _is_pixels(x)
    if x.ndim == 2 and unit:
        for channels in (1, 3):
            side = math.isqrt(x.shape[1] // channels)
            if side >= 8 and x.shape[1:] == (channels * side**2,):
                x = x.reshape(-1, channels, side, side)
                break
    elif x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    if x.ndim == 4 and x.shape[1] == 3 and all((part == part[:, :1]).all() for part in (x[:1], x)):
        x = x[:, :1]  # grey, though saved in colour
    values = torch.from_numpy(np.array(x, np.float32, order="C"))
    if not scaled:
        return values
    low, high = bounds or (0, 1)
    values.div_(255 / (high - low))
    return values if unit else values.add_(low).clamp_(low, high)


def numbered(y: Array) -> Array | None:
    """The labels as numbers, unless they are names."""
    try:
        return y.astype(np.float64)
    except ValueError:
        return None


def class_names(path: Path, y: Array) -> Array:
    """In alphabetical order. A stray word among numbers must not renumber them all."""
    names = np.unique(y)
    words = [str(name) for name in names if numbered(np.array(name)) is None]
    require(
        len(words) == len(names),
        f"{path} has labels that are numbers and labels that are names, such as {words[0]!r}.",
    )
    return names


def labels(path: Path, y: Array, count: int) -> Tensor:
    """Class numbers (N,), from a column or from one-hot rows."""
    require(
        y.ndim and len(y) == count, f"{path} has {count} inputs, but labels of shape {y.shape}."
    )
    y = y.reshape(count, -1)
    if y.shape[1] > 1:
        one_hot = ((y == 1).sum(1) == 1).all() and ((y == 0) | (y == 1)).all()
        require(
            one_hot, f"{path} has {y.shape[1]} labels for each input, and they are not one-hot."
        )
        y = y.argmax(1)
    y = y.reshape(count)
    wrong = ~((y >= 0) & (y < 100_000) & (y == y.round()))
    require(
        not wrong.any(),
        f"{path}: example {wrong.argmax() + 1} has the label {y[wrong.argmax()]:g}. Labels are "
        "whole class numbers from 0 to 99,999.",
    )
    return torch.from_numpy(y.astype(np.int64))
