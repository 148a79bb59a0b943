"""The self-contained HTML report."""

import base64
from pathlib import Path

import jinja2

from defend.reporting import summary
from defend.reporting.figures import figures
from defend.reporting.record import Record
from defend.storage.files import write


def write_report(path: Path, results: Record) -> None:
    """Write the page, and its figures as SVG files beside it."""
    embedded, runs = {}, results["runs"]
    for name, svg in figures(results):
        write(path.parent / "figures" / f"{name}.svg", svg)
        embedded[name] = base64.b64encode(svg.encode()).decode()
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("defend.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = templates.get_template("report.html").render(
        {"claims": [], "comparison": None} | results,
        named=list(zip(summary.labels(runs), runs, strict=True)),
        figures=embedded,
        summary=summary,
    )
    write(path, html)
