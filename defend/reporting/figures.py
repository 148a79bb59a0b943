"""The report's figures: one line for each method. They have no titles, as a paper wants them."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from defend.reporting.example_grid import example_grid
from defend.reporting.methods import Method, mean_curve, rows_of
from defend.reporting.summary import NORMS, fooled_within, shortened
from defend.storage.files import Record
from defend.threats.names import size_label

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
    "pdf.fonttype": 42,  # TrueType: text that can be searched, in a font that publishers accept
    "svg.hashsalt": "defend",
    "text.parse_math": False,
}
_MOST_BANDS = 7  # more overlapping intervals than this hide the curves
_MOST_POINTS = 400  # of a curve of distances
MOST_GRIDS = 24  # of examples
Style = dict[str, Any]


def _accuracy_axis(axes: Axes, label: str) -> None:
    axes.set(ylim=(-0.02, 1.02), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _band(axes: Axes, x: Any, low: Any, high: Any, style: Style) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.13, lw=0)


def _mean(axes: Axes, curves: Sequence[Any], style: Style, **marks: Any) -> None:
    """The mean of the seeds' curves, in a band of one standard deviation."""
    if points := mean_curve(curves):
        x, mean, spread = np.transpose(points)
        axes.plot(x, mean, **marks, **style)
        if len(curves) > 1:
            _band(axes, x, mean - spread, mean + spread, style)


def _curve(axes: Axes, method: Method, style: Style, *, key: str, label: str) -> None:
    first = method.first[key]
    curves = [zip(run[key]["epsilons"], run[key]["accuracy"], strict=True) for run in method.runs]
    _mean(axes, curves, style, marker="o", ms=5, markevery=first.get("whole_cascade"))
    if len(curves) == 1:
        _band(axes, first["epsilons"], first["low"], first["high"], style)
    _size_axis(axes, method)
    _accuracy_axis(axes, label)


def _size_axis(axes: Axes, method: Method) -> None:
    label = size_label(method.first["threat"])
    axes.set_xlabel(label if axes.get_xlabel() in ("", label) else "ε, in each model's own norm")


def _seeds(axes: Axes, method: Method, style: Style) -> None:
    for run in method.runs:
        axes.plot(run["worst_case"]["epsilons"], run["worst_case"]["accuracy"], lw=0.9, **style)
    _size_axis(axes, method)
    _accuracy_axis(axes, "accuracy under every attack")


def _distances(axes: Axes, method: Method, style: Style, *, key: str) -> None:
    seeds = [fooled_within(run["deepfool"][key]) for run in method.runs if key in run["deepfool"]]
    if seeds:
        pooled = np.unique(np.concatenate([distances for distances, _ in seeds]))
        x = pooled[:: -math.ceil(len(pooled) / _MOST_POINTS)][::-1]
        shares = (np.take(y, np.searchsorted(own, x, "right") - 1) for own, y in seeds)
        _mean(axes, [zip(x, y, strict=True) for y in shares], style, drawstyle="steps-post")
    axes.set_xlabel(f"{NORMS[key]} distance")
    _accuracy_axis(axes, "share fooled within the distance")


def _training(axes: Axes, method: Method, style: Style, *, key: str) -> None:
    histories = [run["history"]["epochs"] for run in method.runs if "history" in run]
    curves = [[(e["epoch"], e[key]) for e in epochs if e[key] is not None] for epochs in histories]
    _mean(axes, curves, style, marker=".")
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if key == "loss":
        axes.set_ylabel("training loss")
    else:
        _accuracy_axis(axes, "validation accuracy under PGD")


_OVERLAYS: dict[str, Callable[[Axes, Method, Style], None]] = {
    "fgsm": partial(_curve, key="audited_fgsm", label="accuracy under FGSM"),
    "worst-case": partial(_curve, key="worst_case", label="accuracy under every attack"),
    "seeds": _seeds,
    **{f"deepfool-{norm}": partial(_distances, key=norm) for norm in NORMS},
    "loss": partial(_training, key="loss"),
    "validation": partial(_training, key="robust_accuracy"),
}
NAMES = (*_OVERLAYS, "transfer", "examples")
FORMATS = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}  # the same bytes each time


def saved(figure: Figure, kind: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)  # or each format would lay it out and draw it twice
        figure.savefig(content := io.BytesIO(), format=kind, metadata=FORMATS[kind])
    return content.getvalue()


def _overlays(rows: list[Method]) -> Iterator[tuple[str, Figure]]:
    styles: list[Style] = [
        {"color": _COLOURS[i % len(_COLOURS)], "ls": _DASHES[i // len(_COLOURS) % len(_DASHES)]}
        for i in range(len(rows))
    ]
    names = [shortened(method.name, 40) for method in rows]
    columns = max(1, 54 // (6 + max(map(len, names))))
    for name, draw in _OVERLAYS.items():
        if name == "seeds" and all(len(method.runs) == 1 for method in rows):
            continue
        figure = Figure((4.6, 3.0 + 0.2 * math.ceil(len(names) / columns)), layout="constrained")
        axes = figure.subplots()
        for method, style in zip(rows, styles, strict=True):
            draw(axes, method, style)
        if len(rows) > _MOST_BANDS:
            for band in list(axes.collections):
                band.remove()
        if axes.lines:
            handles = [Line2D([], [], **style) for style in styles]
            figure.legend(
                handles, names, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
            )
            yield name, figure


def _transfer(rows: list[Method], by_run: Any) -> Figure:
    """Between methods, the mean over pairs of seeds. On the diagonal, each model on its own."""

    def between(maker: Method, victim: Method) -> float:
        pairs = by_run[np.ix_(maker.places, victim.places)]
        return float((pairs.diagonal() if maker is victim else pairs).mean())

    matrix = [[between(maker, victim) for victim in rows] for maker in rows]
    count, names = len(rows), [shortened(method.name, 40) for method in rows]
    side = 0.6 + 0.36 * count
    figure = Figure((side + 1 + 0.075 * max(map(len, names)), side + 0.4), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(matrix, cmap="cividis", vmin=0, vmax=1, edgecolors="white", lw=0.5)
    for (row, column), value in np.ndenumerate(matrix):
        ink = "black" if value > 0.55 else "white"
        axes.text(column + 0.5, row + 0.5, f"{100 * value:.0f}", c=ink, ha="center", va="center")
    centres, ranks = np.arange(count) + 0.5, [str(rank + 1) for rank in range(count)]
    axes.set_xticks(centres, ranks)
    axes.set_yticks(centres, [f"{name} ({rank})" for name, rank in zip(names, ranks, strict=True)])
    axes.set(xlabel="accuracy (%) of rank", ylabel="made on", ylim=(count, 0), frame_on=False)
    axes.tick_params(length=0)
    axes.grid(False)
    return figure


def examples_name(row: int) -> str:
    """Of the example grid of a table's row, counted from 1."""
    return "examples" if row == 1 else f"examples-{row}"


def figures(results: Record) -> dict[str, Figure]:
    """Each figure that is not empty, by name."""
    rows = rows_of(results)
    with matplotlib.rc_context(_STYLE):
        drawn = dict(_overlays(rows)) if rows else {}
        if len(rows) > 1 and "comparison" in results:
            drawn["transfer"] = _transfer(rows, np.array(results["comparison"]["transfer"]))
        for row, method in enumerate(rows[:MOST_GRIDS], 1):
            if method.first["examples"]:
                drawn[examples_name(row)] = example_grid(method.first)
    return drawn
