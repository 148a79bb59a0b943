"""Results in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from defend.errors import printable
from defend.reporting import summary
from defend.reporting.record import Record

_VERDICT_STYLES = dict(zip(summary.VERDICTS, ("green", "bold yellow", "dim"), strict=True))


def _console() -> Console:
    # Markup is off, so that a name such as [red] stays text.
    return Console(markup=False, highlight=False, emoji=False)


def _table(title: str, first: str, *columns: str) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    table.add_column(first, overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table


def _stacked(figure: str, *details: str) -> Text:
    return Text.assemble((figure, "bold"), ("".join(f"\n{d}" for d in details if d), "dim"))


def _accuracies(title: str, named: list[tuple[str, Record]], columns: list[str]) -> Table:
    table = _table(title, "model", "ε", *columns)
    for label, run in named:
        cells = (_stacked(*cell) for cell in summary.accuracy_cells(run, columns))
        table.add_row(label, summary.budget(run).replace(", ", "\n"), *cells)
    return table


def _show_runs(console: Console, runs: list[Record]) -> None:
    named = list(zip(summary.labels(runs), runs, strict=True))
    norms = summary.norms_of(runs)
    measures = [f"{n}\n{m}" for n in norms.values() for m in ("median", "ρ", "fooled")]
    distance = _table("Distance", "model", *measures)
    for label, run in named:
        cells = (c for n in norms for c in summary.distance_cells(run["deepfool"].get(n)))
        distance.add_row(label, *cells)
    console.print("", distance, summary.distance_note(runs), "", sep="\n")
    # A terminal is too narrow for both in one table, as the page has them.
    if further := summary.further_columns(runs):
        console.print(_accuracies("Accuracy under each part", named, further))
    main = _accuracies("Accuracy", named, list(summary.ACCURACIES.values()))
    console.print(main, summary.HOW_TO_READ, sep="\n")
    if sentences := [*summary.seed_spreads(runs), *summary.notes(runs)]:
        console.print("", *sentences, sep="\n")
    for label, run in named:
        for message in summary.warnings(run):
            console.print(Text.assemble((f"\n{label}: ", "bold yellow"), message))


def _show_claims(console: Console, claims: list[Record], departures: Sequence[str]) -> None:
    table = _table("Claims", "claim", "paper", "measured", "verdict")
    for claim in claims:
        paper, accepted, measured, beside = summary.claim_cells(claim)
        verdict = Text(claim["verdict"], _VERDICT_STYLES[claim["verdict"]])
        table.add_row(
            claim["name"], _stacked(paper, accepted), _stacked(measured, *beside), verdict
        )
    console.print("", table, summary.tally(claims), *(f"- {d}" for d in departures), sep="\n")


def show(results: Record, closing: list[str]) -> None:
    results, closing = printable([results, closing])
    console, runs = _console(), results["runs"]
    if runs:
        _show_runs(console, runs)
    if results.get("claims"):
        _show_claims(console, results["claims"], results["departures"])
    if "comparison" in results:
        table = _table("Ranking", "model", "rank", "significantly more robust than ranks")
        for i, label in enumerate(summary.labels(runs)):
            table.add_row(label, str(i + 1), summary.beaten(results["comparison"], i))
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
