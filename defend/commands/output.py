"""A command's results: the files of its output folder, and the terminal."""

from pathlib import Path

from torch import nn

from defend.attacks.geometry import Bounds
from defend.audit.evaluate import evaluate
from defend.backends import ranks
from defend.data.examples import Batch
from defend.recipe.inputs import digest
from defend.recipe.job import Evaluation
from defend.reporting import page, terminal
from defend.reporting.record import Record, record_of
from defend.reporting.tracking import sync_hint
from defend.storage.files import write_json
from defend.storage.folder import REPORT, RESULTS


def measure(model: nn.Module, data: Batch, how: Evaluation, bounds: Bounds) -> Record:
    report = evaluate(
        model, data, how.eps, n=how.n, effort=how.effort, bounds=bounds, progress=True
    )
    return {"test_sha256": digest(data)} | record_of(report)


def save(out: Path, title: str, description: str, runs: list[Record], **more: object) -> Record:
    """`more` holds a reproduction's claims and departures, or a comparison."""
    results = {"title": title, "description": description, "runs": runs, **more}
    ranks.from_first(write_json, out / RESULTS, results)
    ranks.from_first(page.write_report, out / REPORT, results)
    return results


def show(out: Path, results: Record) -> None:
    ranks.from_first(terminal.show, results, [f"Report: {out / REPORT}", *sync_hint(out)])
