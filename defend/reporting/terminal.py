"""Results in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from defend.reporting import summary
from defend.reporting.record import Record


def _table(title: str, *columns: str) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    table.add_column("model", overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table


def show(runs: list[Record], closing: list[str]) -> None:
    # Markup is off, so that a name such as [red] stays text.
    console = Console(markup=False, highlight=False, emoji=False)
    named = list(zip(summary.labels(runs), runs, strict=True))
    accuracy = _table("Accuracy", "ε", *summary.ACCURACIES.values())
    measures = ("median", "ρ", "fooled")
    distance = _table("Distance", *(f"{n}\n{m}" for n in summary.NORMS.values() for m in measures))
    for label, run in named:
        cells = [
            Text.assemble((value, "bold"), (f"\n{interval}\n{n}", "dim"))
            for value, interval, n in summary.accuracy_cells(run)
        ]
        accuracy.add_row(label, f"{run['eps']:.4g}", *cells)
        distance.add_row(
            label, *(c for d in run["deepfool"].values() for c in summary.distance_cells(d))
        )
    console.print(
        "", distance, summary.distance_note(runs), "", accuracy, summary.HOW_TO_READ, sep="\n"
    )
    for sentence in summary.seed_spreads(runs):
        console.print(f"\n{sentence}")
    for label, run in named:
        for message in summary.warnings(run):
            console.print(Text.assemble((f"\n{label}: ", "bold yellow"), message))
    console.print("", *closing, sep="\n", soft_wrap=True)
