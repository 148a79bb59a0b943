"""The paper's figures 2 to 4."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torchvision.utils import make_grid

import defend
from defend.papers.goodfellow.measures import outputs

_SIDE = 28


def _panels(panels: Mapping[str, Tensor], across: int) -> Figure:
    """Each panel holds images with values from 0 to 1."""
    side = 7 / len(panels)
    figure = Figure((7, side + 0.3), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        grid = make_grid(images.reshape(-1, 1, _SIDE, _SIDE), across, padding=1, pad_value=1)
        axes.imshow(grid[0].numpy(), "gray", vmin=0, vmax=1, interpolation="none")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure


def _around_grey(rows: Tensor) -> Tensor:
    return 0.5 + rows / (2 * rows.abs().amax(1, keepdim=True))


def _first_layer(model: nn.Module) -> Tensor:
    return next(model.parameters()).detach().cpu()


def three_against_seven(s: defend.Subject) -> Figure:
    w, x, y = _first_layer(s.model), s.x[:25], s.y[:25]
    changed = defend.fgsm(s.model, x, y, 0.25, bounds=None)
    panels = {"weights": _around_grey(w), "their sign": _around_grey(w.sign())}
    return _panels(panels | {"clean": (x + 0.25) / 1.5, "under FGSM": (changed + 0.25) / 1.5}, 5)


def filters(s: defend.Subject) -> Figure:
    """Of the plain `source`, and of the adversarially trained model."""
    models = {"plain": s.source, "adversarially trained": s.model}
    return _panels({name: _around_grey(_first_layer(m)[:100]) for name, m in models.items()}, 10)


def logits_along_fgsm(s: defend.Subject) -> Figure:
    row = int((s.y == 4).int().argmax())
    x, y, sizes = s.x[row : row + 1], s.y[row : row + 1], torch.linspace(-15, 15, 301)
    direction = (defend.fgsm(s.model, x, y, 1, bounds=None) - x).sign()
    logits = outputs(s.model, x + sizes.view(-1, *[1] * (x.dim() - 1)) * direction)
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for digit, line in enumerate(logits.T):
        axes.plot(sizes, line, label=str(digit), lw=3 if digit == int(y) else 1)
    axes.set(xlabel="ε", ylabel="logit")
    figure.legend(loc="outside right center", title="class", frameon=False)
    return figure
