"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard 2016): the least change that alters the class."""

import math
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor, nn

from defend.attacks.boundary import Method, nearest_mistakes
from defend.attacks.classifier import Classifier, attack_all, examine
from defend.attacks.geometry import UNIT, Bounds, check_norm, clip, length
from defend.errors import require

REFINE = {2.0: 30, math.inf: 8}


class Status(IntEnum):
    ALREADY_WRONG = 0
    FOOLED = 1
    NOT_FOOLED = 2


@dataclass(frozen=True)
class Found:
    """One entry for each image.

    | status        | `adversarial`                | `distance`         |
    | ALREADY_WRONG | the image itself             | 0                  |
    | FOOLED        | the nearest mistake found    | its distance       |
    | NOT_FOOLED    | the last point that it tried | infinity           |
    """

    adversarial: Tensor
    distance: Tensor
    status: Tensor
    iterations: Tensor
    algorithm: str


def describe(method: Method, bounds: Bounds) -> str:
    if bounds is None and method.refine == 0 and method.candidates is None:
        return "the paper's algorithm"
    parts = [
        "unbounded" if bounds is None else "box-aware",
        "refined" if method.refine else "unrefined",
        "all classes" if method.candidates is None else f"up to {method.candidates} classes",
    ]
    return ", ".join(parts)


def deepfool_block(
    net: Classifier, x: Tensor, y: Tensor, method: Method, start: Tensor | None = None
) -> Found:
    """DeepFool on one block, from the images themselves or from known mistakes at `start`."""
    point, crossed, iterations = nearest_mistakes(net, x, y, method, x if start is None else start)
    already = crossed & (length(point - x, math.inf) == 0)
    # The search ran on a tuned copy. The user's own model has the last word, and where it
    # rounds differently the point moves a little further out.
    doubted = (crossed & ~already).nonzero()[:, 0]
    for attempt in range(8):
        if attempt:
            further = torch.lerp(x[doubted], point[doubted], 1 + 0.002 * 2**attempt)
            point[doubted] = clip(further, net.bounds)
        doubted = doubted[~net.wrong(point[doubted], y[doubted])]
        if len(doubted) == 0:
            break
    crossed[doubted] = False
    status = torch.where(crossed, Status.FOOLED, Status.NOT_FOOLED)
    status = status.masked_fill(already, Status.ALREADY_WRONG)
    distance = length(point - x, method.norm).masked_fill(~crossed, math.inf)
    return Found(point, distance, status, iterations, describe(method, net.bounds))


def deepfool(
    model: nn.Module,
    x: Tensor,
    y: Tensor | None = None,
    *,
    norm: float | str = 2,
    bounds: Bounds = UNIT,
    refine: int | None = None,
    candidates: int | None = 4,
    steps: int = 50,
    overshoot: float = 0.02,
) -> Found:
    """Find a misclassified input near each of `x` (N, ...), in the L2 or L∞ `norm`.

    Up to `steps` steps cross the boundary of one of the `candidates` likeliest other classes
    (None: of all). Up to `refine` more slide along it toward the image; the default is 30 in L2
    and 8 in L∞. `bounds=None, refine=0, candidates=None` is the paper's algorithm.
    """
    p = check_norm(norm)
    method = Method(p, REFINE[p] if refine is None else refine, candidates, steps, overshoot)
    require(method.refine >= 0 and overshoot >= 0, "refine and overshoot must be at least 0.")
    require(
        steps >= 1 and (candidates is None or candidates >= 1),
        "steps and candidates must be at least 1.",
    )
    with examine(model, x, bounds) as net:

        def attack(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
            found = deepfool_block(net, x, y, method)
            return found.adversarial, found.distance, found.status, found.iterations

        adversarial, distance, status, iterations = attack_all(net, x, y, attack)
    return Found(adversarial, distance, status, iterations, describe(method, bounds))
