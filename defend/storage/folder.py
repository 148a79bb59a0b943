"""Output folders: each belongs to one experiment, and to one process at a time."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from defend.backends import ranks
from defend.errors import DefendError, require
from defend.storage.files import read_json, write_json

RESULTS, REPORT, _MANIFEST = "results.json", "report.html", "experiment.json"
EVALUATION = "evaluation.json"  # in each run's folder


def default_folder(name: str, settings: dict[str, Any]) -> Path:
    """The same settings always get the same folder, and others never do."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{name}-{digest[:8]}"


def _difference(old: Any, new: Any, where: str) -> str | None:
    """The first setting that differs. One that only a newer version knows does not count."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_difference(old[key], new.get(key), f"{where}.{key}") for key in old)
        return next(filter(None, found), None)
    if old == new:
        return None
    if isinstance(old, dict):
        return f"it has {where[1:]}, which this one lacks"
    return f"{where[1:]} is {old} there and {new} here"


def _take(folder: Path, settings: dict[str, Any], held: ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(filelock.FileLock(folder / ".lock").acquire(blocking=False))
    except filelock.Timeout as error:
        raise DefendError(
            f"Another process is using {folder}. Wait, or choose another --out."
        ) from error
    if (folder / _MANIFEST).exists():
        old = read_json(folder / _MANIFEST)
        difference = _difference(old, json.loads(json.dumps(settings)), "")
        require(
            not difference,
            f"{folder} holds another experiment: {difference}. Choose another --out.",
        )
    else:
        taken = [name for name in (RESULTS, REPORT, *settings) if (folder / name).exists()]
        require(not taken, f"{folder} already holds {', '.join(taken)}. Choose another --out.")
    write_json(folder / _MANIFEST, settings)


@contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Hold `folder` for the experiment with these settings, or refuse."""
    with ExitStack() as held:
        ranks.from_first(_take, folder, settings, held)
        yield
