"""Data sets by name or path."""

import re
from pathlib import Path

import numpy as np
from torch import Tensor

from defend.data import arrays, idx, named, npz, pictures, table
from defend.data.arrays import Raw
from defend.data.shapes import reshaped
from defend.errors import DefendError, require, unknown
from defend.models.architectures import Shape

_TABLES = (".csv", ".tsv", ".txt")
_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}


def _member(folder: Path, split: str) -> Path | None:
    """The file or folder of classes that holds a split, such as `mnist_test.csv` or `train/`."""
    for word in _WORDS[split]:
        found = [
            path
            for path in pictures.visible(folder)
            if word in re.split("[^a-z]+", path.stem.lower())
            and (
                any(map(Path.is_dir, pictures.visible(path)))
                if path.is_dir()
                else path.suffix.lower() in (".npz", ".csv", ".tsv")
            )
        ]
        if found:
            names = " and ".join(path.name for path in found)
            require(len(found) == 1, f"{folder} holds both {names}. Name one of them.")
            return found[0]
    return None


def has_split(source: str | Path, split: str) -> bool:
    """Whether the source sets this split apart. One that sets none apart is read whole for both."""
    if named.is_named(source):
        return True
    path = _existing(source)
    if path.is_dir():
        return bool(idx.find(path, split) or _member(path, split))
    return path.suffix.lower() == ".npz" and npz.has_split(path, split)


def _existing(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        if path.name == source and not path.suffix:
            raise unknown("data set or folder", path.name, named.NAMES)
        raise DefendError(f"There is no data at {path}.")
    return path


def _read(path: Path, split: str, shape: Shape | None) -> Raw:
    if path.is_file():
        if path.suffix.lower() in _TABLES:
            return table.read(path)
        require(
            path.suffix.lower() == ".npz",
            f"{path} is not a data file. Give an .npz or .csv file, or a folder.",
        )
        return npz.read(path, split)
    if files := idx.find(path, split):
        return idx.read_pair(*files)
    if member := _member(path, split):
        return _read(member, split, shape)
    require(
        not any(has_split(path, other) for other in _WORDS) and not any(path.glob("*-ubyte*")),
        f"{path} has no {split} set: neither {' and '.join(idx.names(split))}, nor a file or "
        f"folder named {split}.",
    )
    return pictures.read(path, shape[1:] if shape and len(shape) == 3 else None)


def load_data(
    source: str | Path,
    split: str = "train",
    *,
    shape: Shape | None = None,
    bounds: tuple[float, float] | None = (0.0, 1.0),
) -> tuple[Tensor, Tensor]:
    """Images (N, C, H, W) or feature vectors (N, F), and labels (N,), by name or from a path.

    Pixels from 0 to 255 are scaled to `bounds`. `shape` is that of one input of the model.
    """
    require(split in _WORDS, f"split is train or test, not {split!r}.")
    if isinstance(source, str) and (match := named.SYNTHETIC.fullmatch(source)):
        x, y = named.synthetic(int(match[1]), split)
    else:
        if source == "cifar10":
            path, (values, names) = named.data_root(), named.cifar10(split)
        else:
            is_named = named.is_named(source)
            path = named.idx_folder(str(source), split) if is_named else _existing(source)
            values, names = _read(path, split, shape)
        x = arrays.inputs(path, values, None if bounds is None else (bounds[0], bounds[1]))
        numbers = arrays.numbered(names)
        if numbers is None:
            others = [s for s in _WORDS if s != split and has_split(path, s)]
            known = np.concatenate([names, *(_read(path, s, shape)[1] for s in others)])
            numbers = np.searchsorted(arrays.class_names(path, known), names)
        y = arrays.labels(path, numbers, len(x))
    return (x if shape is None else reshaped(x, tuple(shape))), y
