"""IDX files, the format that MNIST is published in."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from defend.errors import require, unreadable

MOST_BYTES = 4 << 30


def read(path: Path, dimensions: int) -> Tensor:
    """The array of bytes in an IDX file, gzipped or not."""
    expected = "an IDX file of " + ("labels" if dimensions == 1 else "images")
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions:
                raise unreadable(path, expected)
            size = math.prod(shape)
            require(size <= MOST_BYTES, f"{path} claims {size:,} bytes; the limit is 4 GiB.")
            content = file.read(size + 1)
    except (struct.error, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise unreadable(path, expected) from error
    if len(content) != size:
        raise unreadable(path, expected)
    return torch.from_numpy(np.frombuffer(content, np.uint8).reshape(shape).copy())


def names(split: str) -> tuple[str, str]:
    prefix = "t10k" if split == "test" else "train"
    return f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"


def find(folder: Path, split: str) -> list[Path] | None:
    """The image and label files of a split, if the folder has both."""
    found = []
    for name in names(split):
        paths = [path for path in (folder / f"{name}.gz", folder / name) if path.is_file()]
        if not paths:
            return None
        found.append(paths[-1])
    return found


def read_pair(images: Path, labels: Path) -> tuple[Tensor, Tensor]:
    x, y = read(images, 3), read(labels, 1)
    require(len(x) == len(y), f"{images} has {len(x)} images, but {labels} has {len(y)} labels.")
    require(x.numel(), f"{images} is empty.")
    return x[:, None].float().div_(255), y.long()
