"""A command's results: the files of its output folder, and the terminal."""

from pathlib import Path

from defend.backends import ranks
from defend.reporting import page, terminal
from defend.reporting.record import Record
from defend.reporting.tracking import sync_hint
from defend.storage.files import as_json
from defend.storage.folder import REPORT, RESULTS, publish

FILES = (RESULTS, REPORT, *page.FIGURE_FILES)  # all that `save` may write


def publish_results(out: Path, results: Record) -> None:
    publish(out, {RESULTS: as_json(results)})
    html, figures = page.render(results)
    publish(out, {REPORT: html, **figures})


def save(out: Path, title: str, description: str, runs: list[Record], **more: object) -> Record:
    """`more` holds a reproduction's claims and departures, or a comparison."""
    results = {"title": title, "description": description, "runs": runs, **more}
    ranks.from_first(publish_results, out, results)
    return results


def show(out: Path, results: Record) -> None:
    ranks.from_first(terminal.show, results, [f"Report: {out / REPORT}", *sync_hint(out)])
