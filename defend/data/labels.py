"""From the labels that a file holds to class numbers."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from defend.data.reading import Array
from defend.errors import DefendError, require


def as_numbers(y: Array) -> Array | None:
    """The labels as numbers, unless they are names."""
    try:
        return y.astype(np.float64)
    except ValueError:
        return None


def _key(name: str) -> str:
    """Cat and CAT are one class. A and a are two, as in data sets of letters."""
    name = unicodedata.normalize("NFKC", name.strip())  # macOS spells accents another way
    return name.casefold() if len(name) > 1 else name


def class_names(path: Path, splits: Iterable[Array]) -> tuple[str, ...]:
    """In alphabetical order, each as it is most often spelt in the first split that has it."""
    spelt: dict[str, str] = {}
    for y in splits:
        for name, _ in Counter(y.astype(str).ravel().tolist()).most_common():
            spelt.setdefault(_key(name), name)
    words = [name for name in spelt.values() if as_numbers(np.array(name)) is None]
    # A stray word among numbers must not renumber them all.
    require(
        len(words) == len(spelt),
        f"{path} has labels that are numbers and labels that are names, such as {words[0]!r}.",
    )
    return tuple(sorted(words))


def numbered(path: Path, y: Array, names: Sequence[str]) -> Array:
    """Each label's place among `names`."""
    places = {_key(name): i for i, name in enumerate(names)}
    found, which = np.unique(y.astype(str), return_inverse=True)
    for name in found.tolist():
        if _key(name) not in places:
            known = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
            raise DefendError(f"{path} has the class {name!r}, but the classes are {known}.")
    return np.array([places[_key(name)] for name in found.tolist()])[which]


def checked(path: Path, y: Array, count: int) -> Tensor:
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
