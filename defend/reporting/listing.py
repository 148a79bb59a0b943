"""The rows that `defend runs` and the live pages show: one for each method of each experiment."""

import math
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

from defend.errors import printable
from defend.reporting import summary
from defend.reporting.methods import mean_and_spread, mean_curve
from defend.reporting.survey import Experiment, Run, epochs_left
from defend.storage.files import Record
from defend.storage.layout import REPORT

_MOST_POINTS = 120  # of a curve
_WIDEST = 80  # of the settings in a terminal
_FEW_SETTINGS = 5  # where more differ, a row shows only those that are unusual


def _curves(runs: Sequence[Run]) -> Record:
    each = {
        key: [[(e["epoch"], e[key]) for e in run.epochs if key in e] for run in runs]
        for key in ("loss", "robust_accuracy")
    } | {
        key: [run.measured["curves"][key] for run in runs if run.measured]
        for key in ("fgsm", "worst_case")
    }
    curves = {}
    for key, seeds in each.items():
        if points := mean_curve(seeds):
            kept = points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1]
            curves[key] = [(x, round(mean, 5), round(spread, 5)) for x, mean, spread in kept]
    return curves


def _state(experiment: Experiment, runs: Sequence[Run]) -> str:
    if all(run.damage for run in runs):
        return "failed" if runs[0].failed else "damaged"
    if all(run.measured or run.damage for run in runs):
        return "finished"
    if not any(run.started for run in runs):
        return "waiting" if experiment.running else "not started"
    return "running" if experiment.running else "stopped"


def _progress(experiment: Experiment, runs: Sequence[Run]) -> Record:
    """Measuring counts as one more epoch."""
    state, times = _state(experiment, runs), [experiment.seconds_left(run) for run in runs]
    shares = (
        1.0 if run.measured else len(run.epochs) / (len(run.epochs) + epochs_left(run) + 1)
        for run in runs
    )
    left = None if None in times else sum(filter(None, times))
    return {"state": state, "progress": fmean(shares), "left": left and summary.duration(left)}


def _row(experiment: Experiment, name: str, runs: Sequence[Run]) -> Record:
    measured = [run.measured for run in runs if run.measured]
    values = {key: [m["accuracy"].get(key) for m in measured] for key in summary.ACCURACIES}
    return _progress(experiment, runs) | {
        "name": printable(name),
        "seeds": len(runs),
        "measured": len(measured),
        "budget": measured[0]["budget"] if measured else "",
        "axis": measured[0]["axis"] if measured else "",
        "masking": any(m["masking"] for m in measured),
        "accuracy": {k: mean_and_spread(v) for k, v in values.items() if v and None not in v},
        "curves": _curves(runs),
        "damage": printable(runs[0].damage),
    }


def _rows(experiment: Experiment) -> Iterator[Record]:
    """A damaged run has a row of its own, so that it hides none of the other seeds."""
    groups = defaultdict(list)
    for run in experiment.runs:
        alone = run.damage and run.seed is not None
        groups[f"{run.name}, seed {run.seed}" if alone else run.name].append(run)
    for name, runs in groups.items():
        seeds = [
            _row(experiment, f"seed {place if run.seed is None else run.seed}", [run])
            for place, run in enumerate(runs * (len(runs) > 1))
        ]
        yield _row(experiment, name, runs) | {"each": seeds, "settings": runs[0].settings}


def _keep_differences(rows: Sequence[Record]) -> list[str]:
    """Leave each row the settings that vary. Returns the usual values that rows leave out."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for key, value in row["settings"].items():
            counts[key][value] += 1
    varied = {key: values for key, values in counts.items() if len(values) > 1}
    usual = [
        f"{key}={value}"
        for key, values in varied.items()
        for value, count in values.most_common(1)
        if len(varied) > _FEW_SETTINGS and 2 * count > values.total()
    ]
    for row in rows:
        own = [f"{key}={value}" for key, value in row["settings"].items() if key in varied]
        row["settings"], row["words"] = [pair for pair in own if pair not in usual], " ".join(own)
    return usual


def listing(root: Path, experiments: Sequence[Experiment]) -> Record:
    """As plain JSON values. The experiment that changed last comes first."""
    found: list[Record] = []
    for experiment in sorted(experiments, key=lambda experiment: -experiment.changed):
        place, runs = experiment.folder.relative_to(root), experiment.runs
        report = f"./{(place / REPORT).as_posix()}"
        longest = max((epoch["seconds"] for run in runs for epoch in run.epochs[-1:]), default=0)
        found.append(
            _progress(experiment, runs)
            | {
                "name": printable(place.as_posix() if place.parts else root.name),
                "report": (root / place / REPORT).is_file() and quote(os.fsencode(report)),
                "changed": experiment.changed,
                "epoch_seconds": longest,
                "rows": list(_rows(experiment)),
            }
        )
    usual = _keep_differences([row for experiment in found for row in experiment["rows"]])
    return {"title": printable(root.name), "experiments": found, "usual": usual}


def _cells(name: str, row: Record) -> list[str]:
    state = row["state"]
    if state in ("running", "waiting", "stopped"):
        state += f" {int(100 * row['progress'])}%" + f", {row['left']} left" * bool(row["left"])
    if "accuracy" not in row:
        return [name, state]
    figures = (row["accuracy"].get(key) for key in summary.ACCURACIES)
    shown = [summary.percent(*figure) if figure else "" for figure in figures]
    seeds = row["seeds"] if row["measured"] == row["seeds"] else f"{row['measured']}/{row['seeds']}"
    remark = row["damage"] or textwrap.shorten(
        " ".join(row.get("settings", ())), _WIDEST, placeholder=" …"
    )
    return [name, state, str(seeds), row["budget"], *shown, remark]


def as_text(listed: Record, *, seeds: bool) -> str:
    """Plain columns: a table that wraps its cells would take seconds for hundreds of runs."""
    lines = [
        ["experiment", "state", "seeds", "ε", "clean", "FGSM", "robust", "certified", "settings"]
    ]
    for experiment in listed["experiments"]:
        several = len(experiment["rows"]) > 1
        lines += [_cells(experiment["name"], experiment)] * several
        for row in experiment["rows"]:
            lines.append(_cells(f"  {row['name']}" if several else experiment["name"], row))
            lines += [_cells(f"    {seed['name']}", seed) for seed in row["each"] * seeds]
    lines = [[cell.replace("\n", " ") for cell in line] for line in lines]
    widths = [max(len(line[i]) for line in lines if i < len(line)) for i in range(len(lines[0]))]
    text = ["  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines]
    usual = [f"Where not shown: {' '.join(listed['usual'])}"] * bool(listed["usual"])
    return "\n".join(text + usual)
