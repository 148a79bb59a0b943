"""Fixed-budget gradient attacks: FGSM, its iterated targeted form, and PGD.

Each takes inputs `x` (N, ...) and returns as many, within `eps` of them in `norm` and inside
`bounds`. Without labels `y` (N,), the model's predictions stand in.
"""

import math

import torch
from torch import Tensor, nn

from defend.attacks.classifier import attack_all, examine
from defend.attacks.geometry import (
    UNIT,
    Bounds,
    check_eps,
    check_norm,
    clip,
    project,
    steepest,
    uniform,
)
from defend.attacks.margins import margin, soft_margin
from defend.errors import require


def _labels(x: Tensor, target: Tensor | int) -> Tensor:
    return target if isinstance(target, Tensor) else torch.full((len(x),), target, device=x.device)


def fgsm(
    model: nn.Module,
    x: Tensor,
    y: Tensor | None = None,
    eps: float = 0.25,
    *,
    norm: float | str = math.inf,
    target: Tensor | int | None = None,
    bounds: Bounds = UNIT,
) -> Tensor:
    """x + ε·sign ∇ₓJ(x, y) (Goodfellow et al. 2015), or in L2 x + ε·∇ₓJ/‖∇ₓJ‖.

    With `target`, the step goes down J(x, target) instead.
    """
    p = check_norm(norm)
    check_eps(eps, bounds, p)
    with examine(model, x, bounds) as net:

        def attack(x: Tensor, y: Tensor) -> list[Tensor]:
            direction = steepest(net.gradient(x, soft_margin, y)[1], p)
            return [clip(x.add(direction, alpha=eps if target is None else -eps), bounds)]

        return attack_all(net, x, y if target is None else _labels(x, target), attack)[0]


def iterated_fgsm(
    model: nn.Module,
    x: Tensor,
    target: Tensor | int,
    eps: float | None = None,
    *,
    step_size: float = 0.001,
    steps: int = 100,
    norm: float | str = math.inf,
    bounds: Bounds = UNIT,
) -> Tensor:
    """Step toward `target` (Kurakin et al. 2017). Each image stops once it is classified so.

    An image that never gets there is returned after its last step. No `eps`: no budget but that.
    """
    p = check_norm(norm)
    require(steps >= 1 and 0 < step_size < math.inf, "steps and step_size must be positive.")
    if eps is not None:
        check_eps(eps, bounds, p)
    budget = steps * step_size if eps is None else eps
    with examine(model, x, bounds) as net:

        def attack(x: Tensor, target: Tensor) -> list[Tensor]:
            point, live = x.clone(), torch.arange(len(x), device=x.device)
            for _ in range(steps):
                logits, gradient = net.gradient(point[live], soft_margin, target[live])
                short = margin(logits, target[live]) >= -net.tolerance(logits)
                live = live[short]
                if len(live) == 0:
                    break
                moved = point[live] - step_size * steepest(gradient[short], p)
                point[live] = project(moved, x[live], budget, p, bounds)
            return [point]

        return attack_all(net, x, _labels(x, target), attack)[0]


def pgd(
    model: nn.Module,
    x: Tensor,
    y: Tensor | None = None,
    eps: float = 0.3,
    *,
    steps: int = 40,
    step_size: float | None = None,
    restarts: int = 1,
    norm: float | str = math.inf,
    bounds: Bounds = UNIT,
    seed: int = 0,
) -> Tensor:
    """Projected gradient ascent from a random start (Madry et al. 2018).

    Returns the first point that fools the model, or else the one that came closest. Without
    `step_size`, the steps shrink from ε toward zero, which needs no tuning.
    """
    p = check_norm(norm)
    check_eps(eps, bounds, p)
    require(steps >= 1 and restarts >= 1, "steps and restarts must be at least 1.")
    require(step_size is None or 0 < step_size < math.inf, "step_size must be positive.")
    sizes = [step_size or eps * (1 - i / steps) ** 2 for i in range(steps)]
    with examine(model, x, bounds) as net:
        generator = net.generator(seed)

        def attack(x: Tensor, y: Tensor) -> list[Tensor]:
            best, closest = x.clone(), x.new_full((len(x),), -math.inf)
            live = torch.arange(len(x), device=x.device)
            for _ in range(restarts):
                point = x[live] + eps * uniform(x[live], generator)
                for size in [*sizes, 0.0]:
                    if len(live) == 0:
                        return [best]
                    point = project(point, x[live], eps, p, bounds)
                    logits, gradient = net.gradient(point, soft_margin, y[live])
                    lead, done = margin(logits, y[live]), net.fooled(logits, y[live])
                    closer = done | (lead > closest[live])
                    best[live[closer]], closest[live[closer]] = point[closer], lead[closer]
                    live, point = live[~done], (point + size * steepest(gradient, p))[~done]
            return [best]

        return attack_all(net, x, y, attack)[0]
