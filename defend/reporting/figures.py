"""The report's figures, as SVG."""

import io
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
from defend.reporting.summary import NORMS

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
Style = dict[str, Any]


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
    axes.set_xlabel("ε (L∞)")
    _accuracy_axis(axes, "accuracy")


def _distances(axes: Axes, run: Record, style: Style, *, norm: str) -> None:
    found = run["deepfool"][norm]
    fooled = np.sort([distance for distance in found["distance"] if distance])
    shares = np.arange(len(fooled) + 1) / max(1, found["fooled"] + found["not_fooled"])
    axes.step([0, *fooled], shares, where="post", **style)
    axes.set_xlabel(f"{NORMS[norm]} distance")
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
    "fgsm": ("Under FGSM", partial(_curve, key="fgsm")),
    "worst-case": ("Under every attack", partial(_curve, key="worst_case")),
    "deepfool-l2": ("DeepFool, L2", partial(_distances, norm="l2")),
    "deepfool-linf": ("DeepFool, L∞", partial(_distances, norm="linf")),
    "loss": ("Training loss", partial(_training, key="loss")),
    "validation": ("Validation data under PGD", partial(_training, key="robust_accuracy")),
}


def figures(runs: list[Record]) -> Iterator[tuple[str, str]]:
    """The name and SVG of each figure that is not empty. A variant's seeds share a style."""
    styles: dict[str, Style] = {
        name: {
            "color": _COLOURS[i % len(_COLOURS)],
            "ls": _DASHES[i // len(_COLOURS) % len(_DASHES)],
        }
        for i, name in enumerate(dict.fromkeys(run["name"] for run in runs))
    }
    for name, (title, draw) in _FIGURES.items():
        with matplotlib.rc_context(_STYLE):
            rows = (len(styles) + 2) // 3
            figure = Figure((4.6, 3.2 + 0.2 * rows), layout="constrained")
            axes = figure.subplots()
            for run in runs:
                draw(axes, run, styles[run["name"]])
            if not axes.lines:
                continue
            axes.set_title(title, loc="left", fontweight="bold")
            handles = [Line2D([], [], **style) for style in styles.values()]
            figure.legend(
                handles, styles, loc="outside lower center", ncols=3, frameon=False, fontsize=9
            )
            svg = io.StringIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
        yield name, svg.getvalue()
