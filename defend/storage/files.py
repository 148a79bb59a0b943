"""Atomic writes, and JSON with a format number. Nothing here imports torch."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors

from defend.errors import require, unreadable

FORMAT = 2
Record = dict[str, Any]
Upgrade = Callable[[Record], Record]  # from format 1


def write(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step: a crash or a full disk leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def as_json(record: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **record}, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write(path, as_json(record))


def _parse(path: Path, text: str | bytes, upgrade: Upgrade, floats: type = float) -> Record:
    try:
        record: dict[str, Any] = json.loads(text, parse_float=floats)
        number = int(record.pop("format"))
        if number == 1:  # through JSON again, which has no tuples
            record = json.loads(json.dumps(upgrade(record)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise unreadable(path, "a file that defend wrote") from error
    require(
        number <= FORMAT,
        f"{path} has format {number}, and this version reads up to {FORMAT}. Upgrade defend.",
    )
    return record


def read_json(path: Path, upgrade: Upgrade = dict, *, floats: type = float) -> Record:
    """With `floats=str`, decimals stay text, which halves the time where few are needed."""
    return _parse(path, path.read_bytes(), upgrade, floats)


def open_tensors(path: Path, framework: str) -> Any:
    try:
        return safetensors.safe_open(path, framework)
    except safetensors.SafetensorError as error:
        raise unreadable(path, "a safetensors file") from error


def read_header(path: Path, upgrade: Upgrade = dict) -> Record | None:
    """The JSON header of a safetensors file; None unless defend wrote the file."""
    with open_tensors(path, "numpy") as file:
        header = (file.metadata() or {}).get("defend")
    return None if header is None else _parse(path, header, upgrade)
