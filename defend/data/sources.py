"""Data sets by name or path."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from defend.data import arrays, idx, labels, named, npz, pictures, table
from defend.data.held import Held
from defend.data.reading import SPLIT_WORDS, Array, Raw, Reading
from defend.data.shapes import reshaped
from defend.errors import DefendError, require, unknown
from defend.models.shapes import Shape


def _is_table(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(table.SUFFIXES)


def _could_be_split(path: Path) -> bool:
    if path.is_dir():
        return any(map(Path.is_dir, pictures.visible(path)))
    return path.suffix.lower() == ".npz" or (_is_table(path) and ".txt" not in path.name.lower())


def _member(folder: Path, split: str) -> Path | None:
    """The file or folder of classes that holds a split, such as `mnist_test.csv` or `train/`."""
    for word in SPLIT_WORDS[split]:
        found = [
            path
            for path in pictures.visible(folder)
            if word in re.split("[^a-z]+", path.stem.lower()) and _could_be_split(path)
        ]
        if found:
            names = " and ".join(path.name for path in found)
            require(len(found) == 1, f"{folder} holds both {names}. Name one of them.")
            return found[0]
    return None


def _existing(source: str) -> Path:
    path = Path(source)
    if not path.exists():
        if path.name == source and not path.suffix:
            raise unknown("data set or folder", path.name, named.NAMES)
        raise DefendError(f"There is no data at {path}.")
    return path


def has_split(source: str, split: str) -> bool:
    """Whether the source sets this split apart. One that sets none apart is read whole for both."""
    if named.is_named(source):
        return True
    path = _existing(source)
    if path.is_dir():
        return bool(idx.find(path, split) or _member(path, split))
    return path.suffix.lower() == ".npz" and npz.has_split(path, split)


def _holds_data(path: Path) -> bool:
    if not path.is_dir() or (path / "experiment.json").exists():
        return False
    return any(has_split(str(path), s) for s in SPLIT_WORDS) or any(pictures.labelled(path))


def data_name(typed: str | Path) -> str:
    """What a user's words for some data mean: a built-in name, or else an absolute path.

    A folder of data that the user has wins over the built-in set of the same name.
    """
    path = Path(typed).expanduser()
    if isinstance(typed, str) and named.is_named(typed.lower()):
        return str(path.resolve()) if _holds_data(path.resolve()) else typed.lower()
    return str(path.resolve()) if path.exists() or isinstance(typed, Path) else str(typed)


def _read(path: Path, split: str, shape: Shape | None, reading: Reading) -> Raw:
    if _is_table(path):
        return table.read(path, reading)
    if path.is_file() and path.suffix.lower() == ".npz":
        return npz.read(path, split)
    if files := idx.beside(path) if path.is_file() else idx.find(path, split):
        return idx.read_pair(*files)
    require(
        path.is_dir(), f"{path} is not a data file. Give an .npz, CSV or IDX file, or a folder."
    )
    if member := _member(path, split):
        training = _member(path, "train")
        if reading.columns is None and training and _is_table(training):
            reading = replace(reading, columns=table.column_names(training, reading))
        return _read(member, split, shape, reading)
    require(
        not any(has_split(str(path), s) for s in SPLIT_WORDS) and not any(path.glob("*-ubyte*")),
        f"{path} has no {split} set: neither {' and '.join(idx.names(split))}, nor a file or "
        f"folder named {split}.",
    )
    return pictures.read(path, shape[1:] if shape and len(shape) == 3 else None, reading.framing)


def _labels_of(path: Path, split: str, reading: Reading) -> Array:
    member = _member(path, split) if path.is_dir() else None
    if member and member.is_dir():
        return np.array([name for _, name in pictures.listing(member)])
    return _read(path, split, None, reading).labels


def _class_names(path: Path, split: str, own: Array, reading: Reading) -> tuple[str, ...]:
    """Over both splits, so that a class that one lacks does not renumber the others."""
    splits = [s for s in SPLIT_WORDS if s == split or has_split(str(path), s)]
    found = (own if s == split else _labels_of(path, s, reading) for s in splits)
    return labels.class_names(path, found)


def read_data(
    source: str, split: str, shape: Shape | None, bounds: tuple[float, float] | None, how: Reading
) -> tuple[Held, Reading]:
    """The examples of a `data_name`, and how to read other files in the same way."""
    require(split in SPLIT_WORDS, f"split is train or test, not {split!r}.")
    if match := named.SYNTHETIC.fullmatch(source):
        held = Held(*named.synthetic(int(match[1]), split))
    else:
        if source == "cifar10":
            path, raw = named.data_root(), named.cifar10(split)
        else:
            path = named.idx_folder(source, split) if named.is_named(source) else _existing(source)
            raw = _read(path, split, shape, how)
        values, decode, pixels = arrays.inputs(path, raw.values, bounds, how)
        numbers = labels.as_numbers(raw.labels)
        if numbers is None:
            names = how.class_names or _class_names(path, split, raw.labels, how)
            numbers, how = labels.numbered(path, raw.labels, names), replace(how, class_names=names)
        held = Held(values, labels.checked(path, numbers, len(values))).then(decode)
        how = replace(how, pixels=pixels, **raw.header)
    if shape is not None:
        held = held.then(partial(reshaped, shape=tuple(shape)))
        held.inputs(slice(1))  # fails now if the shape does not fit
    return held, how
