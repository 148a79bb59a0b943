"""Second opinions on the shipped models, under the threat that each was trained for.

A steep threshold in front could hide weakness from gradient attacks. So beside AutoAttack, PGD
runs behind that layer, on exactly the box that the layer maps the ε-ball to. Nothing is timed.
"""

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
from defend.training.crafting import input_gradient, unfading_loss


def tune(model: nn.Module, x: Tensor) -> nn.Module:
    return Backend(x.device).tuned(model, torch.rand_like(x), pick)


def behind_threshold(model: nn.Sequential, ball: defend.Linf, x: Tensor, y: Tensor) -> Tensor:
    low, high = map(model[0], ball.enclosure(x))
    body, survived = tune(model[1:], x[:4]), right(model, x, y)
    steps = [(1 - i / 40) ** 2 for i in range(40)]
    for _ in range(3):
        point = torch.lerp(low, high, torch.rand_like(x))
        for size in steps:
            slope = input_gradient(body, point, partial(unfading_loss, y=y))
            point = (point + size * slope.sign()).clamp(low, high)
        survived &= right(body, point, y)
    return survived


def survivors(model: nn.Sequential, data: Batch, threat: defend.Threat) -> dict[str, Tensor | None]:
    report, tuned = defend.evaluate(model, data, threat, effort="full"), tune(model, data[0][:4])
    behind = isinstance(model[0], defend.Threshold) and threat.is_box
    return {
        "audit": torch.tensor([attack is None for attack in report.broken_by], device=DEVICE),
        "behind": in_batches(partial(behind_threshold, model, threat), data, 125)
        if behind
        else None,
        "autoattack": torch.stack([autoattack(tuned, data, b, 125) for b in threat.members]).all(0),
    }


def main() -> None:
    torch.manual_seed(0)
    header("model", "images", "full audit", "PGD behind the threshold", "AutoAttack", "all of them")
    for name, model, data in cases(
        {"goodfellow": 1000, "fast": 1000, "robust": 1000, "robust-l2": 500}
    ):
        found = list(survivors(model, data, as_threat(model.training_eps)).values())
        found.append(torch.stack([each for each in found if each is not None]).all(0))
        row(name, len(data[1]), *("n/a" if s is None else f"{s.float().mean():.1%}" for s in found))


if __name__ == "__main__":
    main()
