"""Second opinions on the thresholded models at ε = 0.3. Nothing here is timed.

Their first layer is a steep threshold, which could hide weakness from gradient attacks. So beside
AutoAttack, PGD runs behind that layer, on exactly the box that the layer maps the ε-ball to.
"""

from functools import partial

import torch
from torch import Tensor, nn

import defend
from benchmarks.audit import autoattack
from benchmarks.common import cases, header, in_batches, right, row
from defend.backends.backend import Backend
from defend.targets.outputs import pick
from defend.training.crafting import input_gradient, unfading_loss

EPS = 0.3


def tune(model: nn.Module, x: Tensor) -> nn.Module:
    return Backend(x.device).tuned(model, torch.rand_like(x), pick)


def behind_threshold(model: nn.Sequential, x: Tensor, y: Tensor) -> Tensor:
    low, high = map(model[0], defend.Linf(EPS).enclosure(x))
    body, survived = tune(model[1:], x[:4]), right(model, x, y)
    steps = [(1 - i / 40) ** 2 for i in range(40)]
    for _ in range(3):
        point = torch.lerp(low, high, torch.rand_like(x))
        for size in steps:
            slope = input_gradient(body, point, partial(unfading_loss, y=y))
            point = (point + size * slope.sign()).clamp(low, high)
        survived &= right(body, point, y)
    return survived


def main() -> None:
    torch.manual_seed(0)
    header("model", "images", "PGD behind the threshold", "AutoAttack")
    for name, model, data in cases({"fast": 500, "robust": 500}):
        behind = in_batches(partial(behind_threshold, model), data, 125)
        standard = autoattack(tune(model, data[0][:4]), data, defend.Linf(EPS), 250)
        row(name, len(behind), f"{behind.float().mean():.1%}", f"{standard.float().mean():.1%}")


if __name__ == "__main__":
    main()
