"""DeepFool's search: step across the decision boundary, then slide along it toward the image.

Images are flattened to rows here. At each point, f is a rival's logit less the true one and w
is its gradient, so the boundary is near the plane f + w·r = 0.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from defend.attacks.classifier import Classifier
from defend.attacks.geometry import clip, length, rescaled, steepest, uniform
from defend.attacks.margins import logit_of, margin, pair_margin, rivals, soft_margin
from defend.attacks.projection import room, shortest_step
from defend.attacks.rows import Rows

_FIRST_TURN, _LAST_TURN = 2.0, 0.06  # a slide's length, as a share of the perturbation's
_FASTEST_PACE = 12  # the most refinement steps that one slide may count for
_MOST_LANDINGS = 4


@dataclass(frozen=True)
class Method:
    norm: float
    refine: int
    candidates: int | None = 4
    steps: int = 50
    overshoot: float = 0.02


@dataclass
class _Live(Rows):
    index: Tensor
    x: Tensor
    y: Tensor
    point: Tensor
    nearest: Tensor  # the distance of the closest mistake so far
    spent: Tensor  # the share of the refinement that is used up
    landings: Tensor  # steps since then, to end on the far side of the boundary


@dataclass
class _Plane(Rows):
    f: Tensor
    w: Tensor
    usable: Tensor  # w, without the entries that push a pixel against its bound
    slope: Tensor  # the rise in f for a unit step: the dual norm of `usable`


def _leader_margin(logits: Tensor, y: Tensor) -> Tensor:
    return pair_margin(logits, y, rivals(logits, y).argmax(1))


class _Steps:
    def __init__(self, net: Classifier, method: Method, shape: torch.Size) -> None:
        self.net, self.method, self.shape = net, method, shape
        self.norm, self.bounds = method.norm, net.bounds

    def plane(self, point: Tensor, f: Tensor, gradient: Tensor) -> _Plane:
        w = gradient.flatten(1)
        usable = w if self.bounds is None else room(point, w.sign(), self.bounds).sign_().mul_(w)
        unit, scale = rescaled(usable)
        dual = unit.abs_().sum(1) if self.norm == math.inf else unit.norm(dim=1)
        return _Plane(f, w, usable, scale * dual)

    def longest(self, step: int) -> float:
        """A plane holds only nearby, and a defended model's first one lies far off."""
        if self.bounds is None or not self.method.refine:
            return math.inf
        width = self.bounds[1] - self.bounds[0]
        if self.norm == math.inf:
            return 0.15 * width * 1.5 ** min(step, 50)
        return 0.03 * width * math.sqrt(self.shape.numel()) * 1.3 ** min(step, 50)

    def choose_class(self, s: _Live, plane: _Plane, rows: Tensor, logits: Tensor) -> None:
        """In `rows`, replace the leading rival's plane wherever another class's is nearer."""
        count = min(self.method.candidates or self.net.classes, self.net.classes - 1)
        values, classes = rivals(logits, s.y).topk(count)
        gaps = logit_of(logits, s.y)[:, None] - values
        steepest_seen, distance = plane.slope.clone(), -plane.f / plane.slope
        # Planes far beyond the longest step are too rough to choose between.
        rows = rows[~(distance[rows] > 4 * self.longest(0))]
        for rank in range(1, count):
            if self.method.candidates is not None:
                # A class is worth a gradient if one a little steeper than any so far would win.
                rows = rows[(gaps[:, rank] < 1.15 * steepest_seen * distance)[rows]]
            if len(rows) == 0:
                return
            images = s.point[rows].reshape(-1, *self.shape)
            _, gradient = self.net.gradient(images, pair_margin, s.y[rows], classes[rows, rank])
            other = self.plane(images.flatten(1), -gaps[rows, rank], gradient)
            steepest_seen[rows] = torch.maximum(steepest_seen[rows], other.slope)
            nearer = -other.f / other.slope < distance[rows]
            won, other = rows[nearer], other.keep(nearer)
            plane.f[won], plane.w[won], distance[won] = other.f, other.w, -other.f / other.slope

    def cross(self, s: _Live, plane: _Plane, tolerance: Tensor, step: int) -> Tensor:
        """DeepFool's step to just past the plane."""
        landing = s.nearest.isfinite()
        overshoot = torch.where(landing, 0.1 * s.landings, self.method.overshoot)
        rise = (1 + overshoot) * (2 * tolerance - plane.f)
        if self.method.refine:
            # On a ridge the steps shrink without ever crossing, so each aims further past.
            beyond = 0.001 * torch.where(landing, 1, step) * length(s.point - s.x, self.norm)
            rise += beyond * plane.slope
        move = shortest_step(s.point, plane.w, rise, self.norm, self.bounds)
        if (longest := self.longest(step)) < math.inf:
            size, cap = length(move, self.norm), torch.where(landing, 0.2 * s.nearest, longest)
            move *= (cap / size.clamp_min(1e-12)).clamp_(max=1)[:, None]
            if (flat := size == 0).any():
                # No gradient here, so look nearby. One pattern for all keeps images independent.
                noise = uniform(move[:1], self.net.generator(step))
                move[flat] = longest * steepest(noise, self.norm)
        return clip(move.add_(s.point), self.bounds)

    def slide(self, s: _Live, plane: _Plane) -> tuple[Tensor, Tensor]:
        """Turn the perturbation toward the gradient, then rescale it to meet the plane.

        Returns the new points, and how much of the refinement this uses up: more where turning
        gains little, so that an image on a smooth boundary finishes in a few steps.
        """
        f, delta = plane.f, s.point - s.x
        radius = length(delta, self.norm)
        turn = _FIRST_TURN * (_LAST_TURN / _FIRST_TURN) ** s.spent
        direction = steepest(plane.usable, self.norm)
        turned = clip(s.point.addcmul(direction, (turn * radius)[:, None]), self.bounds).sub_(s.x)
        turned /= length(turned, self.norm).clamp_min(1e-12)[:, None]
        along, along_turned = (plane.w * delta).sum(1), (plane.w * turned).sum(1)
        # How far the plane lies from the image along the old and the new direction.
        before = (along - f) / along * radius
        after = torch.where(along_turned > 0, (along - f) / along_turned, -f.sign() * math.inf)
        gain = ((1 - after / before).abs() / turn).nan_to_num(math.inf)
        pace = torch.where(along > 0, 0.15 / gain, 1).clamp(1, _FASTEST_PACE)
        # The rougher the boundary, the further past the plane to aim and the less to trust it.
        roughness = 1 / pace - 1 / (_FASTEST_PACE + 1)
        wanted = (after * (1 + 0.06 * turn * roughness)).nan_to_num()
        change = (0.3 * turn).clamp(max=0.15) * radius
        wanted = wanted.clamp(radius - change, radius + change)
        return clip(s.x.addcmul(turned, wanted[:, None]), self.bounds), pace / self.method.refine


def nearest_mistakes(
    net: Classifier, x: Tensor, y: Tensor, method: Method, start: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's nearest mistake (or last point), whether it is one, and the steps taken."""
    steps, index = _Steps(net, method, x.shape[1:]), torch.arange(len(x), device=x.device)
    best, iterations = start.flatten(1).clone(), torch.zeros_like(y)
    crossed, zero = iterations.bool(), x.new_zeros(len(x))
    s = _Live(
        index, x.flatten(1), y, best.clone(), zero + math.inf, zero + (not method.refine), zero
    )
    for step in itertools.count():
        choosing = step == 0 or not method.refine
        images = s.point.reshape(-1, *x.shape[1:])
        logits, gradient = net.gradient(images, _leader_margin if choosing else soft_margin, s.y)
        plane, tolerance = (
            steps.plane(s.point, margin(logits, s.y), gradient),
            net.tolerance(logits),
        )
        radius = length(s.point - s.x, method.norm)
        hit = plane.f > tolerance if step else net.predict(images, logits) != s.y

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
            steps.choose_class(s, plane, (~found & ~done).nonzero()[:, 0], logits)
        s.landings += landing
        if (rows := found & ~landing & ~done).any():
            s.point[rows], used = steps.slide(s.keep(rows), plane.keep(rows))
            s.spent[rows] += used
        if (rows := (~found | landing) & ~done).any():
            s.point[rows] = steps.cross(s.keep(rows), plane.keep(rows), tolerance[rows], step)
        s = s.keep(~done)
    return best.reshape(x.shape), crossed, iterations
