"""FAB, the fast adaptive boundary attack (Croce and Hein 2020), aimed at one class.

It jumps to the linearised boundary however far off that lies, and then works its way back. So it
finds mistakes behind a flat stretch of the loss, where an ascent inside the budget stands still.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from defend.attacks.rows import Chosen, Search
from defend.targets.margins import margin, pair_margin
from defend.targets.target import Target
from defend.threats.threat import Ball

_PULL = 0.2  # the most weight that the image's own projection gets in a step
_OVERSHOOT = 1.05
_RETREAT = 0.8  # the share of a perturbation that is kept after it has fooled the model


@dataclass
class _Jumpers(Search):
    goal: Tensor


def fab(
    target: Target,
    x: Tensor,
    y: Tensor,
    goal: Tensor,
    ball: Ball,
    start: Tensor,
    steps: int,
    reach: float,
) -> Tensor:
    """Each image's nearest mistake, or its last point. It stops at one inside the `ball`.

    It strays at most `reach` budgets from the image.
    """
    ball, rows = ball.fitted(x.flatten(1)), torch.arange(len(x), device=x.device)
    best, nearest = start.flatten(1).clone(), x.new_full((len(x),), math.inf)
    s = _Jumpers(rows, x.flatten(1), y, best.clone(), goal)
    for step in range(steps):
        logits, w = target.gradient(s.point.reshape(-1, *x.shape[1:]), pair_margin, s.y, s.goal)
        w, f = w.flatten(1), pair_margin(logits, s.y, s.goal)
        fooled = margin(logits, s.y) > target.tolerance(logits)
        distance = ball.distance(s.point, s.x).masked_fill_(~fooled, math.inf)
        so_far = nearest[s.index]
        closer = Chosen((distance <= so_far) & (so_far > ball.size))
        closer.copy(best, s.point, s.index)
        closer.copy(nearest, distance, s.index)

        point = torch.where(fooled[:, None], torch.lerp(s.x, s.point, _RETREAT), s.point)
        here, home = (
            ball.shortest_step(origin, w, (w * (s.point - origin)).sum(1) - f, exact=True)
            for origin in (point, s.x)
        )
        near, far = ball.length(here), ball.length(home)
        pull = (near / (near + far).clamp_min(1e-12)).clamp_(max=_PULL)[:, None]
        ends = point.add(here, alpha=_OVERSHOOT), s.x.add(home, alpha=_OVERSHOOT)
        s.point = ball.box.clip(torch.lerp(*ends, pull))
        if reach < math.inf:
            s.point = ball.scaled(reach).project(s.point, s.x)
        if target.backend.looks_after(step) and not (s := s.keep(nearest[s.index] > ball.size)):
            break
    return best.reshape(x.shape)
