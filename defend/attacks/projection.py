"""The shortest step to a hyperplane that stays inside the bounds."""

import math

import torch
from torch import Tensor

from defend.attacks.geometry import Bounds, rescaled

_NEWTON_STEPS = 2


def room(x: Tensor, sign: Tensor, bounds: tuple[float, float]) -> Tensor:
    """How far each pixel can go in the direction of `sign`."""
    return torch.maximum((bounds[0] - x).mul_(sign), (bounds[1] - x).mul_(sign))


def shortest_step(x: Tensor, w: Tensor, rise: Tensor, norm: float, bounds: Bounds) -> Tensor:
    """The least r with w·r = rise and x + r inside the bounds; `x` and `w` are (N, D).

    Without bounds this is DeepFool's step: r = λ·w in L2 and λ·sign w in L∞. With them each
    pixel stops at its bound, so w·r is concave in λ, and Newton's method finds λ from below.
    Where the bounds keep the plane out of reach, the step goes as far as it can.
    """
    w, scale = rescaled(w)
    sign = w.sign().mul_(rise.sign()[:, None])
    need = (rise.abs() / scale).clamp(max=1e18)[:, None]
    weight = w.abs_()
    speed = sign.abs() if norm == math.inf else weight
    rate = weight * speed
    if bounds is None:
        return sign * speed * (need / rate.sum(1, keepdim=True).clamp_min(1e-12))

    limit = room(x, sign, bounds)
    reach, moved, free = torch.zeros_like(need), torch.zeros_like(need), limit.sign()
    for i in range(_NEWTON_STEPS + 1):
        slope = (rate * free).sum(1, keepdim=True).clamp_min_(1e-12)
        reach += (need - moved) / slope
        step = torch.minimum(speed * reach, limit)
        if i < _NEWTON_STEPS:
            moved, free = (weight * step).sum(1, keepdim=True), (limit - step).sign_()
    return step.mul_(sign)
