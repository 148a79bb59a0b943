"""DeepFool's step (Moosavi-Dezfooli et al. 2016): to the nearest linearised decision boundary.

Images are flattened to rows here. At each point, f is a rival's logit less the true one and w
is its gradient, so the boundary is near the plane f + w·r = 0.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from defend.attacks.rows import Chosen, Rows, Search
from defend.targets.margins import logit_of, pair_margin, rivals
from defend.targets.target import Target
from defend.threats.rows import extent, uniform
from defend.threats.threat import Ball

_STEEPER = 1.15  # how much steeper than any seen so far an untried class's plane may be
_RIDGE = 0.001  # of the distance so far: how much further past the plane each step aims
_LANDING_OVERSHOOT, _LANDING_REACH = 0.1, 0.2


@dataclass(frozen=True)
class Method:
    """`ball` gives the norm and the bounds. Its size plays no part."""

    ball: Ball
    refine: int
    candidates: int | None = 4
    steps: int = 50
    overshoot: float = 0.02

    def __str__(self) -> str:
        unbounded = self.ball.box.is_open
        if unbounded and self.refine == 0 and self.candidates is None:
            return "the paper's algorithm"
        parts = [
            "unbounded" if unbounded else "box-aware",
            "refined" if self.refine else "unrefined",
            "all classes" if self.candidates is None else f"up to {self.candidates} classes",
        ]
        return ", ".join(parts)


@dataclass
class Walkers(Search):
    nearest: Tensor  # the distance of the closest mistake so far
    spent: Tensor  # the share of the refinement that is used up
    landings: Tensor  # steps since then, to end on the far side of the boundary
    walking: Tensor  # false once the image is finished, until it is dropped


@dataclass
class Plane(Rows):
    f: Tensor
    w: Tensor
    usable: Tensor  # w, without the entries that push a pixel against its bound
    slope: Tensor  # the rise in f for a unit step: the dual norm of `usable`


class Planes:
    """Finds and crosses planes for images like `x`."""

    def __init__(self, target: Target, method: Method, x: Tensor) -> None:
        self.target, self.method, self.shape = target, method, x.shape[1:]
        self.ball = method.ball.fitted(x).fitted(x.flatten(1))
        self.range = extent(self.ball.box.width)[1] if method.refine else math.inf

    def at(self, point: Tensor, f: Tensor, gradient: Tensor) -> Plane:
        w = gradient.flatten(1)
        usable = self.ball.box.usable(w, point)
        return Plane(f, w, usable, self.ball.slope(usable))

    def longest(self, step: int) -> float:
        """A plane holds only nearby, and a defended model's first one lies far off."""
        return self.range * self.ball.trusted_step(min(step, 50), self.shape.numel())

    def choose_class(self, s: Walkers, plane: Plane, wanted: Tensor, logits: Tensor) -> None:
        """Where `wanted`, replace the leading rival's plane if another class's is nearer."""
        count = min(self.method.candidates or self.target.classes, self.target.classes - 1)
        values, classes = rivals(logits, s.y).topk(count)
        gaps = logit_of(logits, s.y)[:, None] - values
        steepest_seen, distance = plane.slope.clone(), -plane.f / plane.slope
        # Planes far beyond the longest step are too rough to choose between.
        wanted = wanted & ~(distance > 4 * self.longest(0))
        for rank in range(1, count):
            if self.method.candidates is not None:
                wanted = wanted & (gaps[:, rank] < _STEEPER * steepest_seen * distance)
            if not (tried := Chosen(wanted)):
                return
            point, y, rival = tried.of(s.point), tried.of(s.y), tried.of(classes[:, rank])
            _, gradient = self.target.gradient(
                point.reshape(-1, *self.shape), pair_margin, y, rival
            )
            other = self.at(point, -tried.of(gaps[:, rank]), gradient)
            tried.put(steepest_seen, torch.maximum(tried.of(steepest_seen), other.slope))
            far, rows = -other.f / other.slope, tried.of(torch.arange(len(s), device=y.device))
            nearer = Chosen((far < tried.of(distance)) & tried.of(wanted))
            for into, values in ((plane.f, other.f), (plane.w, other.w), (distance, far)):
                nearer.copy(into, values, rows)

    def cross(self, s: Walkers, plane: Plane, tolerance: Tensor, step: int) -> Tensor:
        """The step to just past the plane."""
        ball, landing = self.ball, s.nearest.isfinite()
        overshoot = torch.where(landing, _LANDING_OVERSHOOT * s.landings, self.method.overshoot)
        rise = (1 + overshoot) * (2 * tolerance - plane.f)
        if self.method.refine:
            # On a ridge the steps shrink or undo each other, so each aims further past.
            beyond = _RIDGE * torch.where(landing, 1, step**2) * ball.distance(s.point, s.x)
            rise += beyond * plane.slope
        move = ball.shortest_step(s.point, plane.w, rise)
        if (longest := self.longest(step)) < math.inf:
            size = ball.length(move)
            cap = torch.where(landing, _LANDING_REACH * s.nearest, longest)
            move *= (cap / size.clamp_min(1e-12)).clamp_(max=1)[:, None]
            if flat := Chosen(size == 0):
                # No gradient here, so look nearby. One pattern for all keeps images independent.
                noise = uniform(move[:1], self.target.backend.generator(step))
                flat.put(move, longest * ball.direction(noise))
        return ball.box.clip(move.add_(s.point))
