"""The errors that a user can act on. The command line prints them without a traceback."""

import difflib
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# Control characters, marks that reverse the text after them, and bytes that are not text.
_UNPRINTABLE = re.compile(
    r"[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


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
    short = name.rpartition(".")[2]  # such as lr for learning_rate
    nearest += [
        n
        for n in names
        if "_" in n and short == "".join(re.findall(r"(?:^|_)(\w)", n.rpartition(".")[2]))
    ]
    listed = ", ".join(names[:30]) + ", ..." * (len(names) > 30)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {listed}."
    return DefendError(f"Unknown {kind} {name!r}. {hint}")


def look_up[T](kind: str, name: str, table: Mapping[str, T]) -> T:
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


def printable(value: Any) -> Any:
    """Text, or a record that holds text, with each control character spelt out: \\x1b."""
    if isinstance(value, str):
        return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], value)
    if isinstance(value, dict):
        return {printable(key): printable(item) for key, item in value.items()}
    return [*map(printable, value)] if isinstance(value, list | tuple) else value


def command_line(words: list[str]) -> str:
    """A command as the user's shell would take it."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
