"""The self-contained HTML report, and the files of its figures."""

import base64
from collections.abc import Sequence

from matplotlib.figure import Figure

from defend.errors import printable
from defend.reporting import summary
from defend.reporting.figures import FORMATS, NAMES, examples_name, figures, saved
from defend.reporting.methods import rows_of, seeds_of
from defend.reporting.templates import template
from defend.storage.files import Record
from defend.storage.layout import REPORT

Drawn = Sequence[tuple[str, str, Figure]]  # a paper's own figures, with their names and captions
FIGURE_FILES = [f"figures/{name}.{kind}" for name in NAMES for kind in FORMATS]


def _page(results: Record, svgs: dict[str, bytes], captions: dict[str, str]) -> str:
    rows = rows_of(results)
    grids = [(method, examples_name(row)) for row, method in enumerate(rows, 1)]
    return template("report.html").render(
        {"claims": [], "comparison": None, "command": None} | results,
        rows=rows,
        seeds=seeds_of(results["runs"]),
        findings=[finding for method in rows for finding in summary.findings(method)],
        grids=[(method, name) for method, name in grids if name in svgs],
        figures={name: base64.b64encode(svg).decode() for name, svg in svgs.items()},
        captions=printable(captions),
        summary=summary,
    )


def _saved(drawn: dict[str, Figure], kind: str) -> dict[str, bytes]:
    return {name: saved(figure, kind) for name, figure in drawn.items()}


def page_of(results: Record) -> str:
    results = printable(results)
    return _page(results, _saved(figures(results), "svg"), {})


def files_of(results: Record, papers: Drawn) -> dict[str, bytes | str]:
    results = printable(results)
    drawn = figures(results) | {f"paper-{name}": figure for name, _, figure in papers}
    captions = {f"paper-{name}": caption for name, caption, _ in papers}
    kinds = {kind: _saved(drawn, kind) for kind in FORMATS}
    files = {f"figures/{name}.{kind}": kinds[kind][name] for kind in kinds for name in drawn}
    return {REPORT: _page(results, kinds["svg"], captions), **files}
