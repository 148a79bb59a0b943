"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard 2016): the least change that alters the class."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from defend.arguments import checked
from defend.attacks.boundary import nearest_mistakes
from defend.attacks.planes import Method
from defend.attacks.setting import attacking
from defend.errors import require
from defend.targets.adapter import Model
from defend.targets.defaults import AUTO
from defend.targets.target import Target, attack_all
from defend.threats.box import Bounds
from defend.threats.budgets import norm_named
from defend.threats.rows import largest


class Status(IntEnum):
    """How DeepFool ended on an image: `ALREADY_WRONG`, `FOOLED` or `NOT_FOOLED`."""

    ALREADY_WRONG = 0
    FOOLED = 1
    NOT_FOOLED = 2


@dataclass(frozen=True)
class Found:
    """What DeepFool found, with one entry for each image.

    | status        | `adversarial`                | `distance`         |
    | ------------- | ---------------------------- | ------------------ |
    | ALREADY_WRONG | the image itself             | 0                  |
    | FOOLED        | the nearest mistake found    | its distance       |
    | NOT_FOOLED    | the last point that it tried | infinity           |
    """

    adversarial: Tensor
    distance: Tensor
    status: Tensor
    iterations: Tensor
    algorithm: str


def deepfool_block(
    target: Target, x: Tensor, y: Tensor, method: Method, start: Tensor | None = None
) -> Found:
    """DeepFool on one block, from the images themselves or from known mistakes at `start`."""
    point, crossed, iterations = nearest_mistakes(
        target, x, y, method, x if start is None else start
    )
    ball = method.ball.fitted(x)
    already = crossed & (largest(point - x) == 0)
    # The search ran on a tuned copy. The user's own model has the last word, and where it
    # rounds differently the point moves a little further out.
    doubted = (crossed & ~already).nonzero()[:, 0]
    for attempt in range(8):
        if attempt:
            further = torch.lerp(x[doubted], point[doubted], 1 + 0.002 * 2**attempt)
            point[doubted] = ball.box.clip(further)
        doubted = doubted[~target.wrong(point[doubted], y[doubted])]
        if len(doubted) == 0:
            break
    crossed[doubted] = False
    status = torch.where(crossed, Status.FOOLED, Status.NOT_FOOLED)
    status = status.masked_fill(already, Status.ALREADY_WRONG)
    distance = ball.distance(point, x).masked_fill(~crossed, math.inf)
    return Found(point, distance, status, iterations, str(method))


@checked
def deepfool(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    norm: float | str = 2,
    bounds: Bounds = AUTO,
    refine: int | None = None,
    candidates: int | None = 4,
    steps: int = 50,
    overshoot: float = 0.02,
    surrogate: Model | None = None,
) -> Found:
    """Find a misclassified input near each of `x` (N, ...), in the `norm` 1, 2 or inf.

    Up to `steps` steps cross the boundary of one of the `candidates` likeliest other classes
    (None: of all). Up to `refine` more slide along it toward the image; the default is 5 in L∞
    and 30 otherwise. `bounds=None, refine=0, candidates=None` is the paper's algorithm.
    """
    ball = norm_named(norm)(1)
    refine = ball.refine if refine is None else refine
    require(refine >= 0 and overshoot >= 0, "refine and overshoot must be at least 0.")
    require(
        steps >= 1 and (candidates is None or candidates >= 1),
        "steps and candidates must be at least 1.",
    )
    with attacking(model, x, y, bounds, surrogate=surrogate) as s:
        method = Method(ball.within(s.box), refine, candidates, steps, overshoot)

        def attack(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
            found = deepfool_block(s.target, x, y, method)
            return found.adversarial, found.distance, found.status, found.iterations

        adversarial, distance, status, iterations = attack_all(s.target, s.x, s.y, attack)
    return Found(adversarial, distance, status, iterations, str(method))
