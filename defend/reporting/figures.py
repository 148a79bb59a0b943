"""The report's figures."""

import io
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from defend.reporting.record import Record
from defend.reporting.summary import NORMS, fooled_within, labels, size_label

# Okabe and Ito's colours, which colour-blind readers can tell apart; then the dashes change.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "svg.hashsalt": "defend",
    "text.parse_math": False,
}
_MOST_BANDS = 7  # more overlapping intervals than this hide the curves
Style = dict[str, Any]


def _short(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:19]}…{name[-20:]}"


def _accuracy_axis(axes: Axes, label: str) -> None:
    axes.set(ylim=(-0.02, 1.02), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _curve(axes: Axes, run: Record, style: Style, *, key: str) -> None:
    curve = run[key]
    marked = curve.get("whole_cascade")
    axes.plot(curve["epsilons"], curve["accuracy"], marker="o", ms=5, markevery=marked, **style)
    axes.fill_between(
        curve["epsilons"], curve["low"], curve["high"], color=style["color"], alpha=0.13, lw=0
    )
    axes.set_xlabel(size_label(run))
    _accuracy_axis(axes, "accuracy")


def _distances(axes: Axes, run: Record, style: Style, *, key: str) -> None:
    if found := run["deepfool"].get(key):
        axes.step(*fooled_within(found), where="post", **style)
    axes.set_xlabel(f"{NORMS[key]} distance")
    _accuracy_axis(axes, "share fooled within the distance")


def _training(axes: Axes, run: Record, style: Style, *, key: str) -> None:
    epochs = [e for e in run.get("history", {}).get("epochs", ()) if e[key] is not None]
    if epochs:
        axes.plot([e["epoch"] for e in epochs], [e[key] for e in epochs], marker=".", **style)
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if key == "loss":
        axes.set_ylabel("loss")
    else:
        _accuracy_axis(axes, "accuracy")


_FIGURES: dict[str, tuple[str, Callable[[Axes, Record, Style], None]]] = {
    "fgsm": ("Under FGSM", partial(_curve, key="audited_fgsm")),
    "worst-case": ("Under every attack", partial(_curve, key="worst_case")),
    "deepfool-l2": ("DeepFool, L2", partial(_distances, key="l2")),
    "deepfool-linf": ("DeepFool, L∞", partial(_distances, key="linf")),
    "deepfool-l1": ("DeepFool, L1", partial(_distances, key="l1")),
    "loss": ("Training loss", partial(_training, key="loss")),
    "validation": ("Validation data under PGD", partial(_training, key="robust_accuracy")),
}
NAMES = (*_FIGURES, "transfer")


def svg(figure: Figure) -> str:
    with matplotlib.rc_context(_STYLE):
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()


def _overlays(runs: list[Record]) -> Iterator[tuple[str, Figure]]:
    """A variant's seeds share a style."""
    styles: dict[str, Style] = {
        name: {
            "color": _COLOURS[i % len(_COLOURS)],
            "ls": _DASHES[i // len(_COLOURS) % len(_DASHES)],
        }
        for i, name in enumerate(dict.fromkeys(run["name"] for run in runs))
    }
    names = [_short(name) for name in styles]
    columns = max(1, 54 // (6 + max(map(len, names))))
    for name, (title, draw) in _FIGURES.items():
        figure = Figure((4.6, 3.2 + 0.2 * math.ceil(len(names) / columns)), layout="constrained")
        axes = figure.subplots()
        for run in runs:
            draw(axes, run, styles[run["name"]])
        if name in ("fgsm", "worst-case") and len(set(map(size_label, runs))) > 1:
            axes.set_xlabel("ε, in each model's own norm")
        if len(runs) > _MOST_BANDS:
            for band in list(axes.collections):
                band.remove()
        if axes.lines:
            axes.set_title(title, loc="left", fontweight="bold")
            handles = [Line2D([], [], **style) for style in styles.values()]
            figure.legend(
                handles, names, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
            )
            yield name, figure


def _transfer(runs: list[Record], matrix: list[list[float]]) -> Figure:
    count, names = len(runs), [_short(label) for label in labels(runs)]
    side = 0.6 + 0.36 * count
    figure = Figure((side + 2 + 0.075 * max(map(len, names)), side + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(matrix, cmap="cividis", vmin=0, vmax=1, edgecolors="white", lw=0.5)
    for (row, column), value in np.ndenumerate(matrix):
        ink = "black" if value > 0.55 else "white"
        axes.text(column + 0.5, row + 0.5, f"{100 * value:.0f}", c=ink, ha="center", va="center")
    centres, ranks = np.arange(count) + 0.5, [str(rank + 1) for rank in range(count)]
    axes.set_xticks(centres, ranks)
    axes.set_yticks(centres, [f"{name} ({rank})" for name, rank in zip(names, ranks, strict=True)])
    axes.set(xlabel="tried on (rank)", ylabel="made on", ylim=(count, 0), frame_on=False)
    axes.tick_params(length=0)
    axes.grid(False)
    figure.suptitle("Accuracy on transferred examples, %", fontweight="bold")
    return figure


def figures(results: Record) -> dict[str, Figure]:
    """Each figure that is not empty, by name."""
    runs = results["runs"]
    with matplotlib.rc_context(_STYLE):
        drawn = list(_overlays(runs)) if runs else []
        if len(runs) > 1 and "comparison" in results:
            drawn.append(("transfer", _transfer(runs, results["comparison"]["transfer"])))
    return dict(drawn)
