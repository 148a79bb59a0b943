"""The audit's multi-step attack: signed ascent in L∞, with a step size for each image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from defend.attacks.classifier import Classifier
from defend.attacks.geometry import box, per_image
from defend.attacks.margins import margin, pair_margin, soft_margin
from defend.attacks.rows import Search


@dataclass
class _Climb(Search):
    goal: Tensor
    size: Tensor
    loss: Tensor


def apgd(
    net: Classifier,
    x: Tensor,
    y: Tensor,
    eps: float,
    start: Tensor,
    steps: int,
    target: Tensor | None = None,
) -> Tensor:
    """The point of highest margin that each image reached.

    As in Croce and Hein's APGD, the first step crosses the whole box and an image's steps shrink
    when its loss stops rising. They also fall to zero by the end, so that a short run settles.
    """
    best, lead = start.clone(), x.new_full((len(x),), -math.inf)
    size = torch.full_like(lead, 2 * eps)
    rows = torch.arange(len(x), device=x.device)
    goal = y if target is None else target
    s = _Climb(rows, y, *box(x, eps, net.bounds), start, goal, size, lead.clone())
    loss_of = (lambda logits, y, _: soft_margin(logits, y)) if target is None else pair_margin
    for step in range(steps):
        logits, gradient = net.gradient(s.point, loss_of, s.y, s.goal)
        now, loss = margin(logits, s.y), loss_of(logits, s.y, s.goal)
        closer = now > lead[s.index]
        best[s.index[closer]], lead[s.index[closer]] = s.point[closer], now[closer]
        ceiling = 2 * eps * (1 - step / steps) ** 2
        s.size = torch.where(loss > s.loss, s.size, s.size * 0.1 ** (4 / steps)).clamp_(max=ceiling)
        s.point = s.point.addcmul(gradient.sign_(), per_image(s.size, x)).clamp_(s.low, s.high)
        s.loss = loss
        s = s.keep(~net.fooled(logits, s.y))
        if len(s) == 0:
            break
    return best
