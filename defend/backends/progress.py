"""Progress bars."""

import sys
from typing import NoReturn

from tqdm.auto import tqdm

from defend.backends import ranks


def progress_bar(title: str | None, total: int, done: int = 0) -> tqdm[NoReturn]:
    """Silent without a title, and sparing when the output is a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10
    silent = not title or ranks.rank() > 0
    return tqdm(desc=title, total=total, initial=done, disable=silent, mininterval=interval)
