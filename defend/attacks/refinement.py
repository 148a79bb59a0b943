"""Our addition to DeepFool: once across the boundary, slide along it toward the image."""

import math

import torch
from torch import Tensor

from defend.attacks.planes import Plane, Walkers
from defend.threats.threat import Ball

_FIRST_TURN, _LAST_TURN = 2.5, 0.08  # a slide's length, as a share of the perturbation's
_USUAL_GAIN = 0.15  # the share of its turn by which a slide is expected to shorten it
_FASTEST_PACE = 12  # the most slides that one may count for, where it gains less than that
_PAST_THE_PLANE = 0.06  # of the turn: how far past the plane to aim on a rough boundary
_MOST_CHANGE, _CHANGE_PER_TURN = 0.15, 0.3  # of the perturbation's length, in one slide
_WAY_BACK = 0.25  # of the way out to the nearest mistake: a point that came in too far may go this


def slide(ball: Ball, s: Walkers, plane: Plane) -> tuple[Tensor, Tensor]:
    """Turn the perturbation toward the gradient, then rescale it to meet the plane.

    Returns the new points, and how many slides this one counts for: more where turning gains
    little, so that an image on a smooth boundary finishes in a few steps.
    """
    f, delta = plane.f, s.point - s.x
    radius = ball.length(delta)
    turn = _FIRST_TURN * (_LAST_TURN / _FIRST_TURN) ** s.spent
    moved = s.point.addcmul(ball.direction(plane.usable), (turn * radius)[:, None])
    turned = ball.retract(moved, s.x, radius).sub_(s.x)
    turned /= ball.length(turned).clamp_min(1e-12)[:, None]
    along, along_turned = (plane.w * delta).sum(1), (plane.w * turned).sum(1)
    # How far the plane lies from the image along the old and the new direction.
    before = (along - f) / along * radius
    after = torch.where(along_turned > 0, (along - f) / along_turned, -f.sign() * math.inf)
    gain = ((1 - after / before).abs() / turn).nan_to_num(math.inf)
    pace = torch.where(along > 0, _USUAL_GAIN / gain, 1).clamp(1, _FASTEST_PACE)
    roughness = 1 / pace - 1 / (_FASTEST_PACE + 1)
    wanted = (after * (1 + _PAST_THE_PLANE * turn * roughness)).nan_to_num()
    change = (_CHANGE_PER_TURN * turn).clamp(max=_MOST_CHANGE) * radius
    furthest = radius + torch.maximum(change, _WAY_BACK * (s.nearest - radius))
    # `before` is measured, and the turn's gain only promised. So a point deep beyond the boundary
    # may come in twice as far, and one that is well short of it may not come in at all.
    measured = before.where(along > 0, radius).clamp(radius - change, furthest)
    wanted = wanted.clamp(measured - change, furthest)
    return ball.box.clip(s.x.addcmul(turned, wanted[:, None])), pace
