"""The self-contained HTML report."""

import base64

import jinja2

from defend.errors import printable
from defend.reporting import summary
from defend.reporting.figures import NAMES, figures, svg
from defend.reporting.record import Record

FIGURE_FILES = {f"figures/{name}.svg": name for name in NAMES}


def render(results: Record) -> tuple[str, dict[str, str]]:
    """The page, and the SVG file of each of its figures."""
    results = printable(results)
    drawn, runs = {name: svg(figure) for name, figure in figures(results).items()}, results["runs"]
    embedded = {name: base64.b64encode(text.encode()).decode() for name, text in drawn.items()}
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
    return html, {file: drawn[name] for file, name in FIGURE_FILES.items() if name in drawn}
