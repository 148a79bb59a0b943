"""The names of the files in an output folder, and finding such folders. No torch is imported."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import filelock

DEFAULT_ROOT = Path("runs")
# In an output folder
RESULTS, REPORT, MANIFEST, LOCK = "results.json", "report.html", "experiment.json", ".lock"
CLAIMS = "claims.json"
WRITTEN = "written"  # the manifest's digests of each file that was published
# In the folder of each of its runs
RECIPE, STATE, MODEL = "recipe.json", "state.safetensors", "model.safetensors"
HISTORY, EVALUATION, FAILURE = "history.json", "evaluation.json", "failure.json"
_INNER = {"wandb", "figures", "tables", "measured"}


def experiments_under(root: Path) -> Iterator[Path]:
    """Each output folder at or below `root`, also if it has lost its manifest."""
    seen: set[tuple[int, int]] = set()
    for name, folders, files in os.walk(root, followlinks=True):
        folder, facts = Path(name), Path(name).stat()
        if (place := (facts.st_dev, facts.st_ino)) in seen:  # reached again through a link
            folders.clear()
            continue
        seen.add(place)
        found = MANIFEST in files or (LOCK in files and RESULTS in files)
        folders[:] = sorted(f for f in folders if f[0] != "." and not (found and f in _INNER))
        if found:
            yield folder


def in_use(folder: Path) -> bool:
    """Whether a process holds this output folder now."""
    if not (folder / LOCK).exists():
        return False
    with suppress(OSError):  # a folder that cannot be written to
        try:
            filelock.FileLock(folder / LOCK).acquire(blocking=False).lock.release()
        except filelock.Timeout:
            return True
    return False
