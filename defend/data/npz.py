"""NumPy's .npz archives. Nothing in them is unpickled."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from defend.data.arrays import check_size
from defend.data.reading import SPLIT_WORDS, Array, Raw
from defend.errors import DefendError, require, unreadable

_INPUTS = ("x", "image", "img", "data", "feature", "input", "sample", "arr0")
_LABELS = ("y", "label", "lbl", "target", "class", "arr1")


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except DefendError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise unreadable(path, "an .npz archive") from error


def _members(archive: zipfile.ZipFile, split: str | None) -> list[str] | None:
    """The inputs and labels: `x`, or in an archive with splits `x_test`, `testX`, `test-images`."""
    present = {re.sub(r"\.npy$|[^a-z0-9]", "", name.lower()): name for name in archive.namelist()}
    for mark in SPLIT_WORDS[split] if split else [""]:
        found = [
            [
                present[key]
                for word in words
                for spelt in (word, f"{word}s", f"{word}es")
                for key in (spelt + mark, mark + spelt)
                if key in present
            ]
            for words in (_INPUTS, _LABELS)
        ]
        if all(found):
            return [names[0] for names in found]
    return None


def _array(path: Path, archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as file:
        require(np.lib.format.read_magic(file) == (1, 0), f"{name} in {path} is not a plain array.")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        require(not dtype.hasobject, f"{name} in {path} holds pickled objects. Save plain arrays.")
        check_size(path, (*shape, max(1, dtype.itemsize // 8)))
        file.seek(0)
        return np.lib.format.read_array(file)


def has_split(path: Path, split: str) -> bool:
    with _opened(path) as archive:
        return _members(archive, split) is not None


def read(path: Path, split: str) -> Raw:
    with _opened(path) as archive:
        names = _members(archive, split) or _members(archive, None)
        if names is None:
            held = ", ".join(name.removesuffix(".npy") for name in archive.namelist()) or "nothing"
            raise DefendError(
                f"{path} needs arrays named x and y, or x_{split} and y_{split}. It holds {held}."
            )
        return Raw(_array(path, archive, names[0]), _array(path, archive, names[1]))
