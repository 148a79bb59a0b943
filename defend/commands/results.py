"""Results in Python: saved, drawn and displayed as the command line does it."""

import html
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

lazy from matplotlib.figure import Figure

from defend.audit import report
from defend.errors import printable
from defend.reporting import summary
from defend.reporting.methods import rows_of
from defend.reporting.record import record_of
from defend.storage.files import Record
from defend.storage.identity import Identity, digest
from defend.storage.layout import REPORT
lazy from defend.commands.live import followed
lazy from defend.commands.output import FILES, publish_results
lazy from defend.reporting.figures import figures
lazy from defend.reporting.page import page_of


class _Shown(ABC):
    @property
    @abstractmethod
    def results(self) -> Record:
        """What `results.json` holds."""

    def save(self, out: str | Path) -> Path:
        """Write `results.json`, the page, figures and tables to a folder. Returns the page."""
        out, results = Path(out).expanduser(), self.results
        with followed(out, {"saved": Identity({"sha256": {"results": digest(results)}})}, FILES):
            publish_results(out, results)
        return out / REPORT

    def figures(self) -> dict[str, Figure]:
        """The page's figures by name, to change or save as you like."""
        return figures(printable(self.results))

    def _repr_html_(self) -> str:
        """For notebooks: the page, in a frame that keeps its styles to itself."""
        page = html.escape(page_of(self.results))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 46rem; border: 0"></iframe>'


def unsaved(name: str, run: Record) -> Record:
    """The entry of a model that no file holds."""
    return {"name": name, "seed": None, "checkpoint": None, "data": "given in Python"} | run


class Report(report.Report, _Shown):
    __doc__ = report.Report.__doc__

    @property
    def results(self) -> Record:
        return {
            "title": "Evaluation",
            "description": "",
            "runs": [unsaved("model", record_of(self))],
        }


@dataclass(frozen=True, repr=False)
class Comparison(_Shown):
    """Models on the same images under one threat, from the most robust down."""

    record: Record

    @property
    def results(self) -> Record:
        return self.record

    @property
    def robust_accuracy(self) -> dict[str, float]:
        """By name, in rank order. Examples that transfer from another model count against it."""
        return {run["name"]: run["robust_accuracy"] for run in self.record["runs"]}

    def __repr__(self) -> str:
        rows, comparison = rows_of(self.record), self.record["comparison"]
        return "\n".join(
            f"{rank}. {row.name}: robust {row.first['robust_accuracy']:.2%}, ahead of "
            + summary.beaten(comparison, rows, row).replace("–", "-")
            for rank, row in enumerate(rows, 1)
        )
