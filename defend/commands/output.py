"""A command's results: the files of its output folder, and the terminal."""

from pathlib import Path

from defend.backends import ranks
from defend.reporting import page, tables, terminal
from defend.reporting.tracking import sync_hint
from defend.storage.files import Record, as_json
from defend.storage.folder import publish
from defend.storage.layout import CLAIMS, REPORT, RESULTS

# These are checked before any work is done.
FILES = (RESULTS, CLAIMS, REPORT, *page.FIGURE_FILES, *tables.FILES)


def publish_results(out: Path, results: Record, drawn: page.Drawn = ()) -> None:
    publish(out, {RESULTS: as_json(results)})
    publish(out, {**page.files_of(results, drawn), **tables.files_of(results)})


def save(
    out: Path,
    title: str,
    description: str,
    runs: list[Record],
    drawn: page.Drawn = (),
    **more: object,
) -> Record:
    """`more` holds the command that was given, and a reproduction's claims and departures."""
    results = {"title": title, "description": description, "runs": runs, **more}
    ranks.from_first(publish_results, out, results, drawn)
    return results


def show(out: Path, results: Record, *remarks: str) -> None:
    ranks.from_first(terminal.show, results, [f"Report: {out / REPORT}", *remarks, *sync_hint(out)])
