"""IDX files, the format that MNIST is published in."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from defend.data.arrays import check_size
from defend.data.reading import Array, Raw
from defend.errors import require, unreadable

_NAME = re.compile(r"(.*)(images[-.]idx3|labels[-.]idx1)-ubyte(\.gz)?")


def read(path: Path, dimensions: int) -> Array:
    """The array of bytes in an IDX file, gzipped or not."""
    expected = "an IDX file of " + ("labels" if dimensions == 1 else "images")
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions:
                raise unreadable(path, expected)
            check_size(path, shape)
            content = np.empty(math.prod(shape) + 1, np.uint8)
            size = 0
            while count := file.readinto(content[size : size + (1 << 24)].data):
                size += count
    except (struct.error, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise unreadable(path, expected) from error
    if size != math.prod(shape):
        raise unreadable(path, expected)
    return content[:size].reshape(shape)


def names(split: str) -> tuple[str, str]:
    prefix = "t10k" if split == "test" else "train"
    return f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"


def _file(folder: Path, name: str) -> Path | None:
    """Kaggle's copies have a dot before `idx`, or lie in a folder of their own name."""
    spellings = [n + end for n in (name, name.replace("-idx", ".idx")) for end in ("", ".gz")]
    places = folder, folder / "raw", folder / name
    paths = (place / spelling for place in places for spelling in spellings)
    return next(filter(Path.is_file, paths), None)


def _pair(folder: Path, images: str, labels: str) -> tuple[Path, Path] | None:
    found = _file(folder, images), _file(folder, labels)
    return (found[0], found[1]) if found[0] and found[1] else None


def find(folder: Path, split: str) -> tuple[Path, Path] | None:
    """The image and label files of a split, in the folder or as torchvision lays them under it."""
    if own := _pair(folder, *names(split)):
        return own
    found = list(filter(None, (_pair(raw, *names(split)) for raw in sorted(folder.glob("*/raw")))))
    places = " and ".join(str(images.parent) for images, _ in found)
    require(len(found) < 2, f"{folder} holds several data sets: {places}. Name one of them.")
    return found[0] if found else None


def beside(path: Path) -> tuple[Path, Path] | None:
    """The image and label files, if `path` is named as one of them."""
    if not (match := _NAME.fullmatch(path.name)):
        return None
    wanted = f"{match[1]}images-idx3-ubyte", f"{match[1]}labels-idx1-ubyte"
    found = _pair(path.parent, *wanted) or _pair(path.parent.parent, *wanted)
    require(found, f"{path} needs both {' and '.join(wanted)} in its folder.")
    return found


def read_pair(images: Path, labels: Path) -> Raw:
    x, y = read(images, 3), read(labels, 1)
    require(len(x) == len(y), f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
    return Raw(x, y)
