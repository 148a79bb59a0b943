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
from defend.attacks.geometry import Bounds, clip, length, rescaled, steepest, uniform
from defend.attacks.margins import logit_of, margin, pair_margin, rivals, soft_margin
from defend.attacks.projection import shortest_step
from defend.attacks.rows import Rows

_FIRST_TURN, _LAST_TURN = 0.8, 0.04  # a slide's length, as a share of the perturbation's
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


def _usable(w: Tensor, point: Tensor, bounds: Bounds) -> Tensor:
    """The gradient, without the entries that push a pixel against its bound."""
    if bounds is None:
        return w
    sign = w.sign()
    room = (sum(bounds) / 2 - point).mul_(sign).add_((bounds[1] - bounds[0]) / 2)
    return room.sign_().mul_(w)


def _slope(w: Tensor, norm: float) -> Tensor:
    """The rise in f for a unit step: the dual norm of w."""
    unit, scale = rescaled(w)
    return scale * (unit.abs_().sum(1) if norm == math.inf else unit.norm(dim=1))


def _leader_margin(logits: Tensor, y: Tensor) -> Tensor:
    return pair_margin(logits, y, rivals(logits, y).argmax(1))


class _Search:
    def __init__(self, net: Classifier, method: Method, shape: torch.Size) -> None:
        self.net, self.method, self.shape = net, method, shape
        self.norm, self.bounds = method.norm, net.bounds

    def longest_step(self, step: int) -> float:
        """Far from the image the plane says little, and a defended model's first one is far off."""
        if self.bounds is None or not self.method.refine:
            return math.inf
        width = self.bounds[1] - self.bounds[0]
        if self.norm == math.inf:
            return 0.15 * width * 1.5 ** min(step, 50)
        return 0.035 * width * math.sqrt(self.shape.numel()) * 1.3 ** min(step, 50)

    def choose_planes(self, s: _Live, rows: Tensor, logits: Tensor, f: Tensor, w: Tensor) -> None:
        """Replace the leading rival's plane in `f` and `w` wherever another class's is nearer."""
        count = min(self.method.candidates or self.net.classes, self.net.classes - 1)
        values, classes = rivals(logits, s.y).topk(count)
        gaps = logit_of(logits, s.y)[:, None] - values
        steepest_seen = _slope(_usable(w, s.point, self.bounds), self.norm)
        distance = -f / steepest_seen
        # Planes far beyond the longest step are too rough to choose between.
        rows = rows[~(distance[rows] > 4 * self.longest_step(0))]
        for rank in range(1, count):
            if self.method.candidates is not None:
                # A class is worth a gradient if one a little steeper than any so far would win.
                rows = rows[(gaps[:, rank] < 1.3 * steepest_seen * distance)[rows]]
            if len(rows) == 0:
                return
            point, gap = s.point[rows], gaps[rows, rank]
            images = point.reshape(-1, *self.shape)
            other = self.net.gradient(images, pair_margin, s.y[rows], classes[rows, rank])[
                1
            ].flatten(1)
            slope = _slope(_usable(other, point, self.bounds), self.norm)
            steepest_seen[rows] = torch.maximum(steepest_seen[rows], slope)
            nearer = gap / slope < distance[rows]
            won = rows[nearer]
            f[won], w[won], distance[won] = -gap[nearer], other[nearer], (gap / slope)[nearer]

    def cross(self, s: _Live, f: Tensor, w: Tensor, tolerance: Tensor, step: int) -> Tensor:
        """DeepFool's step to just past the plane."""
        landing = s.nearest.isfinite()
        rise = (1 + torch.where(landing, 0.1 * s.landings, self.method.overshoot)) * (
            2 * tolerance - f
        )
        if landing.any():
            rise += torch.where(
                landing, 0.003 * s.nearest * _slope(_usable(w, s.point, self.bounds), self.norm), 0
            )
        move = shortest_step(s.point, w, rise, self.norm, self.bounds)
        longest = self.longest_step(step)
        if longest < math.inf:
            size = length(move, self.norm)
            move *= (torch.where(landing, 0.2 * s.nearest, longest) / size.clamp_min(1e-12)).clamp_(
                max=1
            )[:, None]
            if (flat := size == 0).any():
                # No gradient here, so look nearby. One pattern for all keeps images independent.
                noise = uniform(move[:1], self.net.generator(step))
                move[flat] = longest * steepest(noise, self.norm)
        return clip(move.add_(s.point), self.bounds)

    def slide(self, s: _Live, f: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the perturbation toward the gradient, then rescale it to meet the plane.

        Returns the new points, and how much of the refinement this uses up: more where turning
        gains little, so that an image on a smooth boundary finishes in a few steps.
        """
        delta = s.point - s.x
        radius = length(delta, self.norm)
        turn = _FIRST_TURN * (_LAST_TURN / _FIRST_TURN) ** s.spent
        direction = steepest(_usable(w, s.point, self.bounds), self.norm)
        turned = clip(s.point.addcmul(direction, (turn * radius)[:, None]), self.bounds).sub_(s.x)
        turned /= length(turned, self.norm).clamp_min(1e-12)[:, None]
        along, along_turned = (w * delta).sum(1), (w * turned).sum(1)
        # How far the plane lies from the image along the old and the new direction.
        before = (along - f) / along * radius
        after = torch.where(along_turned > 0, (along - f) / along_turned, -f.sign() * math.inf)
        change = 0.3 * turn * radius
        wanted = (after * (1 + 0.02 * turn)).nan_to_num().clamp(radius - change, radius + change)
        gain = ((1 - after / before).abs() / turn).nan_to_num(math.inf)
        pace = torch.where(along > 0, 0.3 / gain, 1).clamp(1, _FASTEST_PACE)
        return clip(s.x.addcmul(turned, wanted[:, None]), self.bounds), pace / self.method.refine


def nearest_mistakes(
    net: Classifier, x: Tensor, y: Tensor, method: Method, start: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's nearest mistake (or last point), whether it is one, and the steps taken."""
    search, n = _Search(net, method, x.shape[1:]), len(x)
    best, crossed, iterations = start.flatten(1).clone(), y.new_zeros(n).bool(), y.new_zeros(n)
    nearest, unused = x.new_full((n,), math.inf), x.new_full((n,), 0.0 if method.refine else 1.0)
    s = _Live(
        torch.arange(n, device=x.device),
        x.flatten(1),
        y,
        best.clone(),
        nearest,
        unused,
        x.new_zeros(n),
    )
    for step in itertools.count():
        choosing = step == 0 or not method.refine
        images = s.point.reshape(-1, *x.shape[1:])
        logits, w = net.gradient(images, _leader_margin if choosing else soft_margin, s.y)
        w, f, tolerance = w.flatten(1), margin(logits, s.y), net.tolerance(logits)
        radius = length(s.point - s.x, method.norm)
        hit = f > tolerance if step else net.predict(images, logits) != s.y

        closer = hit & (radius < s.nearest)
        s.nearest = torch.where(closer, radius, s.nearest)
        found = s.nearest.isfinite()
        saved = (closer | ~found).nonzero()[:, 0]
        best[s.index[saved]], crossed[s.index], iterations[s.index] = s.point[saved], found, step

        landing = found & (s.spent >= 1 - 1e-6)
        done = (hit & (radius == 0)) | (~found & (step >= method.steps))
        if landing.any():
            hopeless = radius - f / _slope(_usable(w, s.point, net.bounds), method.norm) > s.nearest
            done |= landing & (hit | hopeless | (s.landings >= _MOST_LANDINGS))
        if done.all():
            break
        if choosing:
            search.choose_planes(s, (~found & ~done).nonzero()[:, 0], logits, f, w)
        s.landings += landing
        sliding, crossing = found & ~landing & ~done, (~found | landing) & ~done
        if sliding.any():
            s.point[sliding], used = search.slide(s.keep(sliding), f[sliding], w[sliding])
            s.spent[sliding] += used
        if crossing.any():
            s.point[crossing] = search.cross(
                s.keep(crossing), f[crossing], w[crossing], tolerance[crossing], step
            )
        s = s.keep(~done)
    return best.reshape(x.shape), crossed, iterations
