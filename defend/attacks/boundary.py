"""DeepFool's search: cross the decision boundary, slide along it, and land on its far side."""

import itertools
import math

import torch
from torch import Tensor

from defend.attacks.planes import Method, Planes, Walkers
from defend.attacks.refinement import slide
from defend.targets.margins import margin, pair_margin, rivals, soft_margin
from defend.targets.target import Target

_MOST_LANDINGS = 4  # steps to get back across the boundary after the last slide


def _leader_margin(logits: Tensor, y: Tensor) -> Tensor:
    return pair_margin(logits, y, rivals(logits, y).argmax(1))


def nearest_mistakes(
    target: Target, x: Tensor, y: Tensor, method: Method, start: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's nearest mistake (or last point), whether it is one, and the steps taken."""
    planes, index = Planes(target, method, x), torch.arange(len(x), device=x.device)
    best, iterations = start.flatten(1).clone(), torch.zeros_like(y)
    crossed, zero = iterations.bool(), x.new_zeros(len(x))
    s = Walkers(
        index, x.flatten(1), y, best.clone(), zero + math.inf, zero + (not method.refine), zero
    )
    for step in itertools.count():
        choosing = step == 0 or not method.refine
        images = s.point.reshape(-1, *x.shape[1:])
        logits, gradient = target.gradient(images, _leader_margin if choosing else soft_margin, s.y)
        plane = planes.at(s.point, margin(logits, s.y), gradient)
        radius, tolerance = planes.ball.distance(s.point, s.x), target.tolerance(logits)
        hit = plane.f > tolerance if step else target.predict(images, logits) != s.y

        closer = hit & (radius < s.nearest)
        s.nearest = torch.where(closer, radius, s.nearest)
        found = s.nearest.isfinite()
        saved = (closer | ~found).nonzero()[:, 0]
        best[s.index[saved]], crossed[s.index], iterations[s.index] = s.point[saved], found, step

        landing = found & (s.spent >= 1 - 1e-6)
        hopeless = (radius - plane.f / plane.slope > s.nearest) | (s.landings >= _MOST_LANDINGS)
        done = (s.nearest == 0) | (landing & (hit | hopeless)) | (~found & (step >= method.steps))
        if done.all():
            break
        if choosing:
            planes.choose_class(s, plane, (~found & ~done).nonzero()[:, 0], logits)
        s.landings += landing
        if (rows := found & ~landing & ~done).any():
            s.point[rows], used = slide(planes.ball, s.keep(rows), plane.keep(rows))
            s.spent[rows] += used / method.refine
        if (rows := (~found | landing) & ~done).any():
            s.point[rows] = planes.cross(s.keep(rows), plane.keep(rows), tolerance[rows], step)
        s = s.keep(~done)
    return best.reshape(x.shape), crossed, iterations
