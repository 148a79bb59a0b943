"""Accuracy under FGSM at several ε, from one gradient."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from defend.attacks.classifier import Classifier, examine
from defend.attacks.geometry import UNIT, Bounds, check_eps, clip, length
from defend.attacks.margins import soft_margin
from defend.attacks.rows import Rows
from defend.audit.statistics import Curve, curve
from defend.backends.checks import check_labels
from defend.data.examples import Batch, Data, Examples, examples
from defend.errors import require


@dataclass
class Verdicts(Rows):
    """Each image's label, and its predicted class clean and under FGSM at each of E budgets."""

    y: Tensor
    clean: Tensor
    attacked: Tensor  # (N, E)
    flat: Tensor  # whether it has no gradient

    @property
    def right(self) -> Tensor:
        """(N, E). An image that is misclassified clean counts as wrong at every ε."""
        return (self.attacked == self.y[:, None]) & (self.clean == self.y)[:, None]


def default_epsilons(bounds: Bounds) -> list[float]:
    """0 to 30% of the inputs' range, in steps of 5%."""
    width = 1.0 if bounds is None else bounds[1] - bounds[0]
    return [width * step / 20 for step in range(7)]


def checked_epsilons(epsilons: Iterable[float] | None, bounds: Bounds) -> list[float]:
    values = default_epsilons(bounds) if epsilons is None else [float(eps) for eps in epsilons]
    require(values, "epsilons is empty.")
    for eps in values:
        check_eps(eps, bounds)
    return values


def blocks_of(net: Classifier, data: Examples) -> Iterator[Batch]:
    check_labels(data.labels, len(data), net.classes)
    for x, y in data.batches(net.block_size):
        yield from net.blocks(x, y)


def perturbed(x: Tensor, direction: Tensor, eps: float, bounds: Bounds) -> Tensor:
    return clip(x.add(direction, alpha=eps), bounds)


def sweep(net: Classifier, x: Tensor, y: Tensor, epsilons: list[float]) -> tuple[Verdicts, Tensor]:
    """The verdicts on one block, and the direction of its attack."""
    logits, gradient = net.gradient(x, soft_margin, y)
    direction, clean = gradient.sign_(), net.predict(x, logits)
    columns = [
        net.predict(perturbed(x, direction, e, net.bounds)) if e else clean for e in epsilons
    ]
    flat = length(direction, math.inf) == 0
    return Verdicts(y, clean, torch.stack(columns, 1), flat), direction


def fgsm_sweep(
    model: nn.Module,
    data: Data,
    epsilons: Iterable[float] | None = None,
    *,
    bounds: Bounds = UNIT,
) -> Curve:
    """Accuracy under L∞ FGSM at each ε. An image that is misclassified clean counts as wrong.

    FGSM accuracy alone says little about robustness; `evaluate` says more.
    """
    values, given = checked_epsilons(epsilons, bounds), examples(data, bounds)
    with examine(model, given.sample, bounds) as net:
        right = [sweep(net, x, y, values)[0].right for x, y in blocks_of(net, given)]
    return curve(values, torch.cat(right))
