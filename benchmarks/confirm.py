"""Second opinions on the shipped models, under the threat that each was trained for.

A threshold or contrast layer in front could hide weakness from gradient attacks. So beside
AutoAttack, PGD runs behind that layer: in L∞ on exactly the box that the layer maps the ε-ball to,
and in other norms with the gradient passed straight through it. Nothing is timed.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import defend
from benchmarks.audit import autoattack
from benchmarks.common import DEVICE, cases, header, in_batches, right, row
from defend.backends.backend import Backend
from defend.data.held import Batch
from defend.targets.outputs import pick
from defend.threats.budgets import as_threat
from defend.threats.threat import Ball
from defend.training.crafting import input_gradient, unfading_loss

SIZES = dict.fromkeys(["goodfellow", "fast", "robust", "robust-fashion"], 1000)
SIZES |= dict.fromkeys(["robust-l2", "robust-union"], 500)
STEPS, RESTARTS = 40, 3
Attack = Callable[[Batch, Ball], Tensor]


def tune(model: nn.Module, x: Tensor) -> nn.Module:
    return Backend(x.device).tuned(model, torch.rand_like(x), pick)


def behind_layer(model: nn.Sequential, ball: Ball, x: Tensor, y: Tensor) -> Tensor:
    loss, survived = partial(unfading_loss, y=y), right(model, x, y)
    if not ball.is_box:
        for _ in range(RESTARTS):
            survived &= right(model, defend.maximise(model, x, loss, ball, steps=STEPS), y)
        return survived
    low, high = map(model[0], ball.enclosure(x))
    body = tune(model[1:], x[:4])
    for _ in range(RESTARTS):
        point = torch.lerp(low, high, torch.rand_like(x))
        for i in range(STEPS):
            slope = input_gradient(body, point, loss)
            point = (point + (1 - i / STEPS) ** 2 * slope.sign()).clamp(low, high)
        survived &= right(body, point, y)
    return survived


def against_all(attack: Attack, data: Batch, threat: defend.Threat) -> Tensor:
    """Which images survive every member. Each attacks those that are still standing."""
    standing = torch.ones_like(data[1], dtype=torch.bool)
    for ball in threat.members:
        standing[standing.clone()] = attack((data[0][standing], data[1][standing]), ball)
    return standing


def survivors(model: nn.Sequential, data: Batch, threat: defend.Threat) -> list[Tensor | None]:
    def behind(data: Batch, ball: Ball) -> Tensor:
        return in_batches(partial(behind_layer, model, ball), data, 125)

    report, tuned = defend.evaluate(model, data, threat, effort="full"), tune(model, data[0][:4])
    has_layer = isinstance(model[0], defend.Threshold | defend.Contrast)
    return [
        torch.tensor([attack is None for attack in report.broken_by], device=DEVICE),
        against_all(partial(autoattack, tuned, size=125), data, threat),
        against_all(behind, data, threat) if has_layer else None,
    ]


def main() -> None:
    torch.manual_seed(0)
    header("model", "images", "full audit", "AutoAttack", "PGD behind the layer", "all of them")
    for name, model, data in cases(SIZES):
        found = survivors(model, data, as_threat(model.training_eps))
        found.append(torch.stack([each for each in found if each is not None]).all(0))
        row(name, len(data[1]), *("n/a" if s is None else f"{s.float().mean():.1%}" for s in found))


if __name__ == "__main__":
    main()
