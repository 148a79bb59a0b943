"""The errors that a user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


class DefendError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class TrainingError(DefendError):
    """Training went wrong in a way that more epochs would not mend."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise DefendError(message)


def unknown(kind: str, name: str, known: Iterable[str]) -> DefendError:
    """The error for a misspelt name, with the nearest right one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    listed = ", ".join(names[:30]) + ", ..." * (len(names) > 30)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {listed}."
    return DefendError(f"Unknown {kind} {name!r}. {hint}")


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]


def unreadable(path: Path, expected: str) -> DefendError:
    """The error for a file that is not what it should be, saying what it holds instead."""
    with path.open("rb") as file:
        start = file.read(512).lower()
    if not start:
        found = "it is empty"
    elif b"<html" in start or b"<!doctype" in start:
        found = "it holds an HTML page, probably from a failed download"
    elif start.startswith(b"version https://git-lfs"):
        found = "it holds a Git LFS pointer; run `git lfs pull`"
    else:
        found = "it is truncated, damaged or of another kind"
    return DefendError(f"{path} is not {expected}: {found}.")
