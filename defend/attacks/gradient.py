"""Fixed-budget gradient attacks: FGSM, its iterated targeted form, and PGD.

Each takes inputs `x` (N, ...) and returns as many, inside the threat `eps` and the `bounds`. A
number as `eps` is a budget in `norm`, by default L∞. Without labels `y`, the model's predictions
stand in. `surrogate` is a model whose gradient is used in place of the model's own.
"""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor

from defend.arguments import checked
from defend.attacks.ascent import GOAL, narrowing, scheduled, search
from defend.attacks.rows import Chosen
from defend.attacks.setting import attacking
from defend.errors import require
from defend.targets.adapter import Model
from defend.targets.defaults import AUTO
from defend.targets.margins import margin, soft_margin
from defend.targets.target import Target, attack_all
from defend.threats.box import Bounds
from defend.threats.budgets import Budget, usual_budget
from defend.threats.threat import Threat
from defend.threats.union import best_of, highest


def with_fgsm(target: Target, x: Tensor, y: Tensor, threat: Threat, way: int = 1) -> Tensor:
    """FGSM on one block: up the loss, or with a `way` of −1 down it."""
    gradient = target.exact_gradient(x, soft_margin, y)[1].mul_(way)
    points = [ball.furthest(gradient, x) for ball in threat.members]
    return best_of(points, lambda point: way * margin(target.logits(point), y))


def with_pgd(
    target: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    generator: torch.Generator | None,
    steps: int,
    step_size: float | None = None,
    restarts: int = 1,
) -> Tensor:
    """PGD on one block. Each restart, and each member of a union, gets the images that are left.

    Without a `generator`, it starts from the images themselves.
    """
    best, closest = x.clone(), x.new_full((len(x),), -math.inf)
    together, live = target.backend.copies(x, restarts), torch.arange(len(x), device=x.device)
    for turn, (begun, ball) in enumerate(product(range(0, restarts, together), threat.members)):
        if turn and len(live := (closest < math.inf).nonzero()[:, 0]) == 0:
            break
        rows = live.repeat(min(together, restarts - begun))
        start = x[rows] if generator is None else ball.sample(x[rows], generator)
        given = target, x[rows], y[rows], ball, start
        if step_size is None:
            points, leads = narrowing(*given, steps)
        else:
            pace = scheduled([step_size * threat.unit(ball)] * steps)
            points, leads = search(*given, steps + 1, pace)
        for point, lead in zip(points.split(len(live)), leads.split(len(live)), strict=True):
            closer = Chosen(lead > closest[live])
            closer.copy(best, point, live)
            closer.copy(closest, lead, live)
    return best


@checked
def fgsm(
    model: Model,
    x: Any,
    y: Any = None,
    eps: Budget | None = None,
    *,
    norm: float | str | None = None,
    target: Any = None,
    bounds: Bounds = AUTO,
    surrogate: Model | None = None,
) -> Tensor:
    """One step up the loss J: x + ε·sign ∇ₓJ(x, y) (Goodfellow et al. 2015).

    In any threat, this is the allowed point that lies furthest along the gradient. With `target`,
    the step goes down J(x, target) instead. ε is a quarter of the inputs' range by default.
    """
    labels, way = (y, 1) if target is None else (target, -1)
    with attacking(model, x, labels, bounds, eps, surrogate=surrogate) as s:
        threat = s.threat(usual_budget(s.box, 0.25) if eps is None else eps, norm)
        return attack_all(
            s.target, s.x, s.y, lambda x, y: [with_fgsm(s.target, x, y, threat, way)]
        )[0]


@checked
def iterated_fgsm(
    model: Model,
    x: Any,
    target: Any,
    eps: Budget | None = None,
    *,
    step_size: float = 0.001,
    steps: int = 100,
    norm: float | str | None = None,
    bounds: Bounds = AUTO,
    surrogate: Model | None = None,
) -> Tensor:
    """Step toward `target` (Kurakin et al. 2017). Each image stops once it is classified so.

    An image that never gets there is returned where it came closest. Without `eps`, only the
    steps limit the distance.
    """
    require(steps >= 1 and 0 < step_size < math.inf, "steps and step_size must be positive.")
    with attacking(model, x, target, bounds, eps, surrogate=surrogate) as s:
        threat = (
            s.threat(0, norm).resized(steps * step_size) if eps is None else s.threat(eps, norm)
        )

        def attack(x: Tensor, goal: Tensor) -> list[Tensor]:
            found = [
                search(s.target, x, goal, ball, x, steps + 1, pace, GOAL)
                for ball in threat.members
                for pace in [scheduled([step_size * threat.unit(ball)] * steps)]
            ]
            return [highest([point for point, _ in found], [lead for _, lead in found])]

        return attack_all(s.target, s.x, s.y, attack)[0]


@checked
def pgd(
    model: Model,
    x: Any,
    y: Any = None,
    eps: Budget | None = None,
    *,
    steps: int = 40,
    step_size: float | None = None,
    restarts: int = 1,
    random_start: bool = True,
    norm: float | str | None = None,
    bounds: Bounds = AUTO,
    seed: int = 0,
    surrogate: Model | None = None,
) -> Tensor:
    """Projected gradient ascent from a random start (Madry et al. 2018).

    Returns the first point that fools the model, or else the one that came closest. So it is too
    weak for use inside a loss; `maximise` is for that. Without `step_size`, the steps shrink
    toward zero, which needs no tuning. ε is 30% of the inputs' range by default. With
    `random_start=False` it starts from the input itself, as some papers do.
    """
    require(steps >= 1 and restarts >= 1, "steps and restarts must be at least 1.")
    require(random_start or restarts == 1, "Restarts need a random start.")
    require(step_size is None or 0 < step_size < math.inf, "step_size must be positive.")
    with attacking(model, x, y, bounds, eps, surrogate=surrogate, seed=seed) as s:
        threat = s.threat(usual_budget(s.box) if eps is None else eps, norm)
        generator = s.target.backend.generator(seed) if random_start else None

        def attack(x: Tensor, y: Tensor) -> list[Tensor]:
            return [with_pgd(s.target, x, y, threat, generator, steps, step_size, restarts)]

        return attack_all(s.target, s.x, s.y, attack)[0]
