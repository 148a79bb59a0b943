"""One model's examples as a figure: the same images at each ε, and their perturbations."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from defend.reporting.summary import class_name, example_rows, shortened
from defend.storage.files import Record

_MOST_SIZES = 9
_TILE, _GAP, _CAPTION, _MARGIN = 0.5, 0.08, 0.17, 0.85  # inches
_WRONG = "#b34700"


def _pixels(example: Record) -> Any:
    image = Image.open(io.BytesIO(base64.b64decode(example["png"])))
    return np.asarray(image.convert("RGB")) / 255


def example_grid(run: Record) -> Figure:
    """A row for each image and a column for each attack. Grey is no change."""
    *swept, worst = example_rows(run).items()
    kept = np.unique(np.linspace(0, len(swept) - 1, _MOST_SIZES).round().astype(int))
    columns = [*(swept[i] for i in kept), worst]
    images = np.array([[*map(_pixels, examples)] for _, examples in columns])
    changes = images - images[0]
    changes = 0.5 + changes / (2 * np.abs(changes).max() or 1)
    count, across = images.shape[1], _TILE + _GAP
    middle = 0.45 + count * (_TILE + _CAPTION) + 0.1
    width, height = _MARGIN + len(columns) * across, middle + count * across
    figure = Figure((width, height))
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False)
    axes.set_axis_off()

    def tile(pixels: Any, left: float, top: float) -> None:
        axes.imshow(pixels, extent=(left, left + _TILE, top + _TILE, top), interpolation="none")

    def text(x: float, y: float, words: str, **style: Any) -> None:
        axes.text(x, y, words, {"fontsize": 8, "ha": "center", "va": "center"} | style)

    for column, ((attack, size), examples) in enumerate(columns):
        left = _MARGIN + column * across
        text(left + _TILE / 2, 0.24, f"{attack}\n{size:.3g}" if column else "clean\n0")
        for row, example in enumerate(examples):
            top, lower = 0.45 + row * (_TILE + _CAPTION), middle + row * across
            label, guess = (class_name(run, example[key]) for key in ("label", "predicted"))
            tile(images[column, row], left, top)
            tile(changes[column, row], left, lower)
            style: dict[str, str] = {} if guess == label else {"color": _WRONG, "weight": "bold"}
            size = 7 if len(guess) < 9 else 6
            text(left + _TILE / 2, top + _TILE + 0.08, shortened(guess, 11), fontsize=size, **style)
            for y in (top, lower) * (not column):
                text(_MARGIN - _GAP, y + _TILE / 2, shortened(label, 11), fontsize=7, ha="right")
    text(_MARGIN - _GAP, 0.24, "\nε", ha="right")
    text(0.08, (0.45 + middle) / 2, "images", rotation=90)
    text(0.08, (middle + height) / 2, "perturbations", rotation=90)
    axes.set(xlim=(0, width), ylim=(height, 0))
    return figure
