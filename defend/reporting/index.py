"""`index.html`: every experiment under a folder on one page, which follows them as they run."""

import json
from contextlib import suppress
from pathlib import Path

import filelock

from defend.errors import require
from defend.reporting.listing import listing
from defend.reporting.survey import Survey
from defend.reporting.templates import template
from defend.storage.files import Record, write
from defend.storage.layout import DEFAULT_ROOT, experiments_under

INDEX = "index.html"
_CACHE, _CACHE_FORMAT = ".index.json", "1"
_MARK = '<meta name="generator" content="defend runs">'
_LOCK_SECONDS = 30


def live_page(listed: Record, *, is_report: bool) -> str:
    return template("index.html").render(listed=listed, is_report=is_report)


def _is_ours(page: Path) -> bool:
    with suppress(OSError), page.open("rb") as file:
        return _MARK.encode() in file.read(512)
    return False


def indexes_of(out: Path) -> list[Path]:
    """The folders whose index lists `out`: `runs`, and each in which `defend runs` left one."""
    out, default = out.absolute(), DEFAULT_ROOT.absolute()
    return [
        folder
        for folder in dict.fromkeys([out, *out.parents, *out.resolve().parents])
        if _is_ours(folder / INDEX) or (folder == default != out and not (folder / INDEX).exists())
    ]


def listed_under(root: Path, survey: Survey) -> Record:
    found = [survey.experiment(folder) for folder in experiments_under(root)]
    return listing(root, found)


def write_index(root: Path) -> Record:
    """Returns what it listed. Writers take turns, so that an older view never replaces a newer."""
    root = root.resolve()
    require(
        _is_ours(root / INDEX) or not (root / INDEX).exists(),
        f"{root} already holds an {INDEX} that defend did not write. Move that away.",
    )
    with filelock.FileLock(root / ".index.lock", _LOCK_SECONDS):
        known = {}
        with suppress(OSError, ValueError, KeyError, TypeError):  # the cache only saves time
            known = dict(json.loads((root / _CACHE).read_bytes())[_CACHE_FORMAT])
        listed = listed_under(root, survey := Survey(known))
        write(root / INDEX, live_page(listed, is_report=False))
        write(root / _CACHE, json.dumps({_CACHE_FORMAT: survey.known}))
    return listed
