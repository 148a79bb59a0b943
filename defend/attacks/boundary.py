"""DeepFool's search: cross the decision boundary, slide along it, and land on its far side."""

import itertools
import math

import torch
from torch import Tensor

from defend.attacks.planes import Method, Planes, Walkers
from defend.attacks.refinement import slide
from defend.attacks.rows import Chosen
from defend.targets.margins import margin, pair_margin, rivals, soft_margin
from defend.targets.target import Target

_MOST_LANDINGS = 4  # steps to get back across the boundary after the last slide
_STEPS_UNSEEN = 3


def _leader_margin(logits: Tensor, y: Tensor) -> Tensor:
    return pair_margin(logits, y, rivals(logits, y).argmax(1))


def nearest_mistakes(
    target: Target, x: Tensor, y: Tensor, method: Method, start: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's nearest mistake (or last point), whether it is one, and the steps taken."""
    planes, index = Planes(target, method, x), torch.arange(len(x), device=x.device)
    best, iterations = start.flatten(1).clone(), torch.zeros_like(y)
    crossed, zero = iterations.bool(), x.new_zeros(len(x))
    spent, nearest = zero + (not method.refine), zero + math.inf
    s = Walkers(index, x.flatten(1), y, best.clone(), nearest, spent, zero, ~crossed)
    seeking = True  # whether some image has yet to cross, as of the last look
    for step in itertools.count():
        choosing = step == 0 or not method.refine
        images = s.point.reshape(-1, *x.shape[1:])
        logits, gradient = target.gradient(images, _leader_margin if choosing else soft_margin, s.y)
        plane = planes.at(s.point, margin(logits, s.y), gradient)
        radius, tolerance = planes.ball.distance(s.point, s.x), target.tolerance(logits)
        hit = plane.f > tolerance if step else target.predict(images, logits) != s.y

        closer = hit & (radius < s.nearest) & s.walking
        s.nearest = torch.where(closer, radius, s.nearest)
        found = s.nearest < math.inf
        Chosen(closer | (~found & s.walking)).copy(best, s.point, s.index)
        crossed[s.index], iterations[s.index] = found, iterations[s.index] + s.walking

        landing = found & (s.spent >= 1 - 1e-6)
        hopeless = (radius - plane.f / plane.slope > s.nearest) | (s.landings >= _MOST_LANDINGS)
        done = (s.nearest == 0) | (landing & (hit | hopeless))
        s.walking &= ~(done | ~found) if step >= method.steps else ~done
        if looks := target.backend.looks_after(step, _STEPS_UNSEEN):
            if not s.walking.any():
                break
            seeking = bool((~found & s.walking).any())
        if choosing:
            planes.choose_class(s, plane, ~found & s.walking, logits)
        onward = found & ~landing
        if method.refine and (sliding := Chosen(onward & s.walking)):
            point, used = slide(planes.ball, sliding.of(s), sliding.of(plane))
            sliding.put(s.point, point)
            sliding.put(s.spent, sliding.of(s.spent) + used / method.refine)
        # Once all have crossed, an image that is ready to land waits for the next look.
        if (looks or seeking) and (crossing := Chosen(~onward & s.walking)):
            s.landings += landing
            given = crossing.of(s), crossing.of(plane), crossing.of(tolerance)
            crossing.put(s.point, planes.cross(*given, step))
        s = s.keep(s.walking) if looks else s
    return best.reshape(x.shape), crossed, iterations - 1
