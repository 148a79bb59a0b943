"""Accuracy under FGSM at several budgets, from one gradient."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from defend.arguments import checked
from defend.attacks.rows import Rows
from defend.audit.statistics import Curve, curve
from defend.data.examples import Data, Examples, examples
from defend.data.held import Batch
from defend.data.tensors import check_classes
from defend.targets.adapter import Model, as_module
from defend.targets.defaults import AUTO, box_for, trained_threat
from defend.targets.margins import soft_margin
from defend.targets.target import Target, examine
from defend.threats.box import Bounds, Box
from defend.threats.budgets import Budget, sweep_sizes, threat_of
from defend.threats.rows import largest
from defend.threats.threat import Threat


@dataclass
class Verdicts(Rows):
    """Whether each image is classified rightly: 1 or 0, or for a randomised model how often."""

    clean: Tensor
    attacked: Tensor  # (N, members, sizes), also where the clean image was already wrong
    flat: Tensor  # whether it has no gradient

    @property
    def right(self) -> Tensor:
        """(N, sizes). An image that is misclassified clean counts as wrong at every size."""
        return self.attacked.amin(1) * (self.clean > 0)[:, None]


def blocks_of(target: Target, data: Examples) -> Iterator[Batch]:
    check_classes(data.labels, target.classes)
    for x, y in data.batches(target.block_size):
        yield from target.blocks(x, y)


def sweep(
    target: Target, x: Tensor, y: Tensor, threat: Threat, sizes: list[float]
) -> tuple[Verdicts, Tensor]:
    """The verdicts on one block, and the gradient that its attacks follow."""
    logits, gradient = target.exact_gradient(x, soft_margin, y)
    clean, members = target.right(x, y, logits), []
    for ball in threat.members:
        balls = (ball.resized(size * threat.unit(ball)) for size in sizes)
        columns = [
            target.right(each.furthest(gradient, x), y) if each.size else clean for each in balls
        ]
        members.append(torch.stack(columns, 1))
    return Verdicts(clean, torch.stack(members, 1), largest(gradient) == 0), gradient


def prepared(
    model: Model, data: Data, eps: Budget | None, bounds: Bounds
) -> tuple[nn.Module, Examples, Box]:
    """The model as a module, and the data once it is known to lie inside the bounds."""
    given = examples(data)
    module = as_module(model, given.sample)
    box = box_for(module, given.sample, bounds, eps)
    box.check(given.extremes)
    return module, given, box


@checked
def fgsm_sweep(
    model: Model,
    data: Data,
    epsilons: Iterable[float] | None = None,
    *,
    eps: Budget | None = None,
    bounds: Bounds = AUTO,
    surrogate: Model | None = None,
) -> Curve:
    """Accuracy under FGSM at each ε. An image that is misclassified clean counts as wrong.

    The threat `eps` gives the norm, and the range that `epsilons` covers by default. Without it,
    `epsilons` are L∞ budgets; without both, the model's training budget is used.
    FGSM accuracy alone says little about robustness; `evaluate` says more.
    """
    module, given, box = prepared(model, data, eps, bounds)
    if eps is None and epsilons is None:
        threat = trained_threat(module, box)
    else:
        threat = threat_of(0 if eps is None else eps, box)
    sizes = sweep_sizes(threat, epsilons)
    with examine(module, given.sample, box, surrogate=surrogate) as target:
        threat = threat.fitted(target.like(given.sample))
        right, done = torch.empty(len(given), len(sizes), device="cpu"), 0
        for x, y in blocks_of(target, given):
            right[done : done + len(x)] = sweep(target, x, y, threat, sizes)[0].right
            done += len(x)
    return curve(sizes, right)
