"""From the array that a file holds to inputs: their layout and their scale."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from defend.data.reading import Array, Channels, Reading
from defend.errors import DefendError, require

MOST_VALUES = 2**30
_LEAST_SIDE = 8  # a shorter row of values is a feature vector, even if its length is a square
_CLEARLY_SMOOTHER = 0.85


def check_size(path: Path, shape: Sequence[int]) -> None:
    count = math.prod(shape)
    require(
        count <= MOST_VALUES,
        f"{path} claims {count:,} values; the limit is {MOST_VALUES:,}. "
        "Pass larger data to defend.fit or defend.evaluate as a Dataset.",
    )


def _chunks(x: Array) -> Iterator[Array]:
    size = max(1, (1 << 20) // x[0].size)
    return (x[start : start + size] for start in range(0, len(x), size))


def _on_grid(x: Array, levels: int) -> bool:
    """Whether every value is a whole number of steps of 1 / `levels`."""
    steps = (levels * chunk for chunk in _chunks(x))
    return x.dtype.kind != "f" or all(abs(step - step.round()).max() < 1e-3 for step in steps)


def square_image(values: int) -> tuple[int, int] | None:
    """The channels and the side of a square image with this many values, if there is one."""
    sides = ((channels, math.isqrt(values // channels)) for channels in (1, 3))
    return next(((c, s) for c, s in sides if s >= _LEAST_SIDE and c * s * s == values), None)


def _channel_order(path: Path, rows: Array, side: int) -> Channels:
    """Neighbouring pixels of a picture are alike, so the right order gives the smoother image."""

    def roughness(images: Array) -> float:
        return sum(float(abs(np.diff(images, axis=axis)).mean()) for axis in (2, 3))

    some = rows[:: max(1, len(rows) // 200)].astype(np.float32)
    first = roughness(some.reshape(-1, 3, side, side))
    last = roughness(some.reshape(-1, side, side, 3).transpose(0, 3, 1, 2))
    require(
        min(first, last) <= _CLEARLY_SMOOTHER * max(first, last),
        f"{path} holds colour images as rows, and the order of their channels is unclear. Set "
        "channels (data.channels, --channels) to first if each row lists all the red values and "
        "then the green, or to last if it lists red, green and blue for each pixel in turn.",
    )
    return "first" if first <= last else "last"


def _arranged(path: Path, x: Array, fold: bool, is_picture: bool, order: Channels | None) -> Array:
    """Images as (N, C, H, W). Feature vectors (N, F) and sequences (N, T, F) stay as they are."""
    if x.ndim == 2 and fold and (found := square_image(x.shape[1])):
        channels, side = found
        order = "first" if channels == 1 else order or _channel_order(path, x, side)
        x = x.reshape(-1, *((channels, side, side) if order == "first" else (side, side, channels)))
    elif x.ndim == 3 and (is_picture or x.shape[1] == x.shape[2] >= _LEAST_SIDE):
        x, order = x[:, None], "first"
    if x.ndim != 4:
        return x
    could_be = [size in (1, 3, 4) for size in (x.shape[1], x.shape[3])]
    if could_be[1] and (order == "last" or not could_be[0]):
        x = x.transpose(0, 3, 1, 2)
    if x.shape[1] == 3 and all((chunk == chunk[:, :1]).all() for chunk in _chunks(x)):
        return x[:, :1]  # grey, though saved in colour
    return x


def _peak(x: Array, is_image: bool, known: bool) -> int | None:
    """The value of white if these are pixels that need scaling: 255, or 1 in `known` pixels.

    Small counts are features, unless they are stored as 8-bit images.
    """
    low, high = x.min(), x.max()
    if low < 0 or high > 255:
        return None
    if known and high <= 1:
        return 1
    if is_image and high >= 128:
        return 255
    least = 2 if known or (x.dtype == np.uint8 and is_image) else 128
    return 255 if high >= least and _on_grid(x, 1) else None


def _scaled(x: Tensor, peak: int | None, bounds: tuple[float, float]) -> Tensor:
    x = x.to(torch.float32, copy=bool(peak), memory_format=torch.contiguous_format).contiguous()
    if not peak:
        return x
    low, high = bounds
    x.div_(peak / (high - low))
    return x if bounds == (0, 1) else x.add_(low).clamp_(low, high)


def inputs(
    path: Path, x: Array, bounds: tuple[float, float] | None, reading: Reading
) -> tuple[Tensor, Callable[[Tensor], Tensor], bool]:
    """The values, the function that makes float32 inputs of some, and whether it scales pixels."""
    require(x.size, f"{path} is empty.")
    require(x.dtype.kind in "biuf", f"{path} holds values of type {x.dtype}, not numbers.")
    require(2 <= x.ndim <= 4, f"{path} holds an array of shape {x.shape}, not a row per example.")
    if x.dtype.kind == "f":
        finite = np.concatenate([np.isfinite(c).reshape(len(c), -1).all(1) for c in _chunks(x)])
        if not finite.all():
            first = finite.argmin() + 1
            raise DefendError(f"{path} holds NaN or infinite values, first in example {first}.")
    fold = bounds == (0, 1) or bool(reading.pixels)
    is_picture = x.ndim == 3 and x.min() >= 0 and _on_grid(x, 255)
    x = _arranged(path, x, fold, is_picture, reading.channels)
    may_scale = fold or (x.ndim == 4 and (reading.pixels is None or x.dtype == np.uint8))
    peak = _peak(x, x.ndim == 4, bool(reading.pixels)) if may_scale else None
    compact = x.dtype in (np.uint8, np.float32, np.float64) and x.flags.writeable
    values = torch.from_numpy(x if compact else x.astype(np.float32))
    return values, partial(_scaled, peak=peak, bounds=bounds or (0, 1)), peak is not None
