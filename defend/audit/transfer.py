"""Black-box transfer: examples that are made on one model and tried on another."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from defend.attacks.classifier import Classifier, attack_all, examine
from defend.attacks.geometry import Bounds, per_image, project, rescaled
from defend.attacks.margins import soft_margin

_STEPS = 10


def _with_momentum(net: Classifier, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """MI-FGSM (Dong et al. 2018). It never stops early, since a bare mistake seldom transfers."""
    point, velocity = x, torch.zeros_like(x)
    for _ in range(_STEPS):
        unit, _ = rescaled(net.gradient(point, soft_margin, y)[1])
        velocity += unit / per_image(unit.abs().flatten(1).sum(1).clamp_min(1), x)
        point = project(point + eps / 4 * velocity.sign(), x, eps, math.inf, net.bounds)
    return point


def transfer(
    models: Sequence[nn.Module], inputs: Sequence[Tensor], y: Tensor, eps: float, bounds: Bounds
) -> Tensor:
    """(source, target, image): whether the target is right, clean and on the source's example.

    `inputs` holds the same images for each model, in the shape that it takes.
    """

    def right(net: Classifier, x: Tensor) -> Tensor:
        return attack_all(net, x, y, lambda x, y: [~net.wrong(x, y)])[0]

    def examples(net: Classifier, x: Tensor) -> Tensor:
        return attack_all(net, x, y, lambda x, y: [_with_momentum(net, x, y, eps)])[0]

    with ExitStack() as held:
        pairs = [
            (held.enter_context(examine(model, x, bounds)), x)
            for model, x in zip(models, inputs, strict=True)
        ]
        made = (examples(*pair) for pair in pairs)
        rows = [torch.stack([right(net, e.view_as(x)) for net, x in pairs]) for e in made]
        return torch.stack(rows) & torch.stack([right(*pair) for pair in pairs])
