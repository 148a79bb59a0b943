"""Results in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from defend.errors import printable
from defend.reporting import summary
from defend.reporting.methods import Method, rows_of
from defend.storage.files import Record

_VERDICT_STYLES = dict(zip(summary.VERDICTS, ("green", "bold yellow", "cyan", "dim"), strict=True))


def _console() -> Console:
    # Markup is off, so that a name such as [red] stays text.
    return Console(markup=False, highlight=False, emoji=False)


def _table(title: str, first: str, *columns: str) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    table.add_column(first, overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table


def _stacked(figure: str, *details: str) -> Text:
    return Text.assemble((figure, "bold"), ("".join(f"\n{d}" for d in details if d), "dim"))


def _named(method: Method) -> Text:
    return Text.assemble(method.name, (f"\n{summary.seed_count(method)}".rstrip(), "dim"))


def _accuracies(title: str, rows: list[Method], columns: list[str]) -> Table:
    table = _table(title, "model", "ε", *columns)
    for method in rows:
        cells = (_stacked(*cell) for cell in summary.accuracy_cells(method, columns))
        table.add_row(_named(method), summary.budget(method.first).replace(", ", "\n"), *cells)
    return table


def _show_runs(console: Console, runs: list[Record], rows: list[Method]) -> None:
    norms = summary.norms_of(runs)
    measures = [f"{n}\n{m}" for n in norms.values() for m in ("median", "ρ", "fooled")]
    distance = _table("Distance", "model", *measures)
    for method in rows:
        cells = (_stacked(*c) for norm in norms for c in summary.distance_cells(method, norm))
        distance.add_row(_named(method), *cells)
    console.print("", distance, summary.distance_note(runs), "", sep="\n")
    # A terminal is too narrow for both in one table, as the page has them.
    if further := summary.further_columns(runs):
        console.print(_accuracies("Accuracy under each part", rows, further))
    main = _accuracies("Accuracy", rows, list(summary.ACCURACIES.values()))
    console.print(main, summary.HOW_TO_READ, sep="\n")
    if sentences := [*summary.notes(rows)]:
        console.print("", *sentences, sep="\n")
    for method in rows:
        for label, message in summary.findings(method):
            console.print(Text.assemble((f"\n{label}: ", "bold yellow"), message))


def _show_claims(console: Console, claims: list[Record], departures: Sequence[str]) -> None:
    table = _table("Claims", "claim", "paper, and\nwhat agrees", "measured", "verdict")
    for claim in claims:
        paper, accepted, measured, beside = summary.claim_cells(claim)
        verdict = Text(claim["verdict"], _VERDICT_STYLES[claim["verdict"]])
        verdict.append(f"\n{summary.shortening(claim)}".rstrip(), "dim")
        table.add_row(
            claim["name"], _stacked(paper, accepted), _stacked(measured, *beside), verdict
        )
    console.print("", table, summary.tally(claims), *(f"- {d}" for d in departures), sep="\n")


def show(results: Record, closing: list[str]) -> None:
    results, closing = printable([results, closing])
    console, rows = _console(), rows_of(results)
    if rows:
        _show_runs(console, results["runs"], rows)
    if results.get("claims"):
        _show_claims(console, results["claims"], results["departures"])
    if "comparison" in results:
        table = _table("Ranking", "model", "rank", "significantly more robust than ranks")
        for rank, method in enumerate(rows, 1):
            behind = summary.beaten(results["comparison"], rows, method)
            table.add_row(method.name, str(rank), behind)
        console.print("", table, results["description"], sep="\n")
    console.print("", *closing, sep="\n", soft_wrap=True)


def show_forecast(left: Sequence[tuple[str, int, float]]) -> None:
    """From each unfinished variant's name, number of models and seconds for one."""
    table = _table("Training still to do", "variant", "models", "each takes about")
    for name, count, seconds in left:
        table.add_row(name, str(count), summary.duration(seconds))
    total = summary.duration(sum(count * seconds for _, count, seconds in left))
    if left:
        _console().print(table, f"About {total} in all, and then the measurements.\n", sep="\n")


def show_attacks(records: list[Record], out: Path) -> None:
    table = _table("Attacks", "image", "original", "saved file", "L∞", "L2", "success")
    for record in printable(records):
        table.add_row(
            Path(record["image"]).name,
            *(summary.guess(record[kind]) for kind in ("original", "adversarial")),
            f"{255 * record['linf']:.0f}/255",
            f"{record['l2']:.3g}",
            "yes" if record["success"] else "no",
        )
    _console().print("", table)
    _console().print(printable(f"Images: {out}"), soft_wrap=True)
