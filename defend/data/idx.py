"""IDX files, the format that MNIST is published in."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from defend.data.arrays import Array, Raw, check_size
from defend.errors import require, unreadable


def read(path: Path, dimensions: int) -> Array:
    """The array of bytes in an IDX file, gzipped or not."""
    expected = "an IDX file of " + ("labels" if dimensions == 1 else "images")
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions:
                raise unreadable(path, expected)
            check_size(path, shape)
            content = file.read(math.prod(shape) + 1)
    except (struct.error, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise unreadable(path, expected) from error
    if len(content) != math.prod(shape):
        raise unreadable(path, expected)
    return np.frombuffer(content, np.uint8).reshape(shape)


def names(split: str) -> tuple[str, str]:
    prefix = "t10k" if split == "test" else "train"
    return f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"


def _file(folder: Path, name: str) -> Path | None:
    """Kaggle's copies have a dot before `idx`, or lie in a folder of their own name."""
    spellings = [n + end for n in (name, name.replace("-idx", ".idx")) for end in ("", ".gz")]
    places = folder, folder / "raw", folder / name
    paths = (place / spelling for place in places for spelling in spellings)
    return next(filter(Path.is_file, paths), None)


def find(folder: Path, split: str) -> tuple[Path, Path] | None:
    """The image and label files of a split, if the folder has both."""
    images, labels = (_file(folder, name) for name in names(split))
    return (images, labels) if images and labels else None


def read_pair(images: Path, labels: Path) -> Raw:
    x, y = read(images, 3), read(labels, 1)
    require(len(x) == len(y), f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
    return x, y
