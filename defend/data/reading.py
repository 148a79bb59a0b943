"""The decisions that turn a file into tensors, so that a model's test files are read alike."""

from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
Channels = Literal["first", "last"]
# What files, folders and arrays call each split, from the likeliest.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}


@dataclass(frozen=True)
class Framing:
    """How a published model's authors scaled and cropped its pictures."""

    crop: float  # the share of the scaled picture that is kept
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    squash: bool = False  # scale both sides, without keeping their ratio


@dataclass(frozen=True)
class Reading:
    """What is not set is worked out from the file, or asked for where the file is ambiguous."""

    label: str | None = None  # a CSV file's label column: its name, "first" or "last"
    channels: Channels | None = None  # whether colours come before the pixels or within each
    class_names: tuple[str, ...] | None = None  # in the order of the model's outputs
    columns: tuple[str, ...] | None = None  # a CSV file's features, in the model's order
    pixels: bool | None = None  # whether the model's inputs were pixels, scaled to its bounds
    framing: Framing | None = None


@dataclass(frozen=True)
class Raw:
    """Values and labels as a file holds them, and what its header says."""

    values: Array
    labels: Array
    header: dict[str, Any] = field(default_factory=dict)  # fields of `Reading`
