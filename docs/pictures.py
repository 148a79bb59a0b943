"""Draw the README's picture: the shipped models on 500 test digits. It takes a few minutes."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import defend

NAMES = ["natural", "masked", "goodfellow", "fast", "robust", "certified"]
COLOURS = ["#000000", "#D55E00", "#0072B2", "#56B4E9", "#009E73", "#CC79A7"]
PANELS = {"audited_fgsm": "Under FGSM", "worst_case": "Under every attack"}

test = tuple(part[:2000] for part in defend.load_data("mnist", "test"))
figure = Figure((9, 3.3), dpi=110, layout="constrained")
panels = figure.subplots(1, 2, sharey=True)
for name, colour in zip(NAMES, COLOURS, strict=True):
    report = defend.evaluate(defend.load(name), test, 0.3, n=500)
    for axes, (key, title) in zip(panels, PANELS.items(), strict=True):
        curve = getattr(report, key)
        axes.plot(curve.epsilons, curve.accuracy, color=colour, label=name)
        axes.set(title=title, xlabel="ε", xlim=(0, 0.3), ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("accuracy")
panels[0].yaxis.set_major_formatter(PercentFormatter(1))
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
figure.savefig(Path(__file__).parent / "images/shipped.png")
