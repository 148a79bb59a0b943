"""Keeping an experiment's report, and the indexes that list it, current while it runs."""

import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from defend.backends import ranks
from defend.errors import DefendError
from defend.reporting.index import indexes_of, live_page, write_index
from defend.reporting.listing import listing
from defend.reporting.survey import Survey
from defend.storage.folder import Parts, claim, publish
from defend.storage.layout import REPORT

_PATIENCE = 100  # after an epoch, pages are written only if this many times their cost has passed


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except (DefendError, OSError) as error:
        warnings.warn(f"A live page is out of date, and the work goes on: {error}", stacklevel=1)


def _update_indexes(out: Path) -> None:
    for root in indexes_of(out):
        with _harmless():
            write_index(root)


class Live:
    """Until the whole report is written, `report.html` is the index's page for one experiment."""

    def __init__(self, out: Path) -> None:
        self._out, self._survey = out.resolve(), Survey({})
        self._given, self._due, self.shown = out, 0.0, False

    def write_report(self, *, running: bool) -> None:
        self._survey = Survey(self._survey.known)
        listed = listing(self._out, [self._survey.experiment(self._out, running=running)])
        with _harmless():
            publish(self._out, {REPORT: live_page(listed, is_report=True)})

    def update(self) -> None:
        if ranks.rank() == 0:
            start, self.shown = time.perf_counter(), True
            self.write_report(running=True)
            _update_indexes(self._given)
            self._due = start + _PATIENCE * (time.perf_counter() - start)

    def update_if_cheap(self) -> None:
        if time.perf_counter() >= self._due:
            self.update()


@contextmanager
def followed(out: Path, parts: Parts, files: Collection[str]) -> Iterator[Live]:
    """Hold the output folder. However the work ends, the pages then say so."""
    live, first, held = Live(out), ranks.rank() == 0, False
    try:
        with claim(out, parts, files):
            held = True
            try:
                yield live
            except BaseException:
                if live.shown:
                    live.write_report(running=False)
                raise
    finally:
        if first and held:
            _update_indexes(out)
