"""The search behind `robust_accuracy`: each attack gets the images that survived the last."""

import math

import torch
from torch import Tensor

from defend.attacks.ascent import MISTAKE_BY_GOAL, adaptive, narrowing, search
from defend.attacks.fab import fab
from defend.attacks.rows import Chosen
from defend.attacks.square import square
from defend.audit.plans import Stage
from defend.targets.margins import margin, rivals
from defend.targets.target import SEARCH_DRAWS, Target
from defend.threats.threat import Ball
from defend.threats.union import best_of

_SMALLEST_GROUP, _ACCELERATOR_GROUP = 12, 64
_REAL_LOSS = 0.1  # of accuracy: a randomised model's verdict moves by less through luck alone


class Cascade:
    """The worst input found in `ball` around each image of a block, and the attack behind it."""

    def __init__(self, target: Target, x: Tensor, y: Tensor, ball: Ball, skip: Tensor) -> None:
        """`skip` marks the images, such as certified ones, that the long searches leave out."""
        self.target, self.x, self.y, self.ball, self.skip = target, x, y, ball, skip
        self.worst, self.right = x.clone(), x.new_ones(len(x))
        self.lead = torch.full_like(self.right, -math.inf)
        self._attacks: list[str] = []
        self._breaker = torch.zeros_like(y)  # 0, or the place in `_attacks` counted from 1
        self._searched = False
        self.offer("clean", x)

    @property
    def broken_by(self) -> list[str | None]:
        """For each image, the attack that broke it first."""
        names = [None, *self._attacks]
        return [names[place] for place in self._breaker.tolist()]

    def _open(self) -> Tensor:
        """A few draws can all be wrong by chance, so every image gets one real search first."""
        return (self.right > 0) | (self.target.randomised and not self._searched)

    def offer(self, attack: str, points: Tensor, where: Tensor | None = None) -> None:
        """Try another attack's `points`, one for each image or only `where` says."""
        if len(rows := (self._open() if where is None else self._open() & where).nonzero()[:, 0]):
            self._judge(attack, rows, self.ball.project(points[rows], self.x[rows]))

    def _judge(self, attack: str, rows: Tensor, points: Tensor) -> Tensor:
        """Only the user's own model decides. Returns where the points did real harm."""
        right, lead = self.target.verdict(points, self.y[rows], 2 * SEARCH_DRAWS)
        hit = right < self.right[rows] - _REAL_LOSS
        worse = (lead > self.lead[rows]) | (hit & (not self.target.randomised))
        better = Chosen(worse)
        for into, values in ((self.worst, points), (self.lead, lead), (self.right, right)):
            better.copy(into, values, rows)
        self._attacks.append(attack)
        first = worse & (right <= 0.5) & (self._breaker[rows] == 0)
        self._breaker[rows] += first * len(self._attacks)
        return hit

    def _attack(self, stage: Stage, rows: Tensor, generator: torch.Generator) -> Tensor:
        """The stage's worst point for each of these images."""
        target, ball = self.target, self.ball
        ranks = [rank for rank in stage.ranks if rank < target.classes - 1]
        x, y = self.x[rows.repeat(len(ranks))], self.y[rows.repeat(len(ranks))]
        start = ball.sample(x, generator) if stage.fresh else self.worst[rows.repeat(len(ranks))]
        pace = adaptive(ball, stage.steps)
        if stage.attack == "square":
            return square(target, x, y, ball, start, stage.steps, generator)
        if stage.attack == "apgd":
            return search(target, x, y, ball, start, stage.steps, pace)[0]
        likeliest = rivals(target.logits(self.x[rows]), self.y[rows]).topk(max(ranks) + 1).indices
        goal = torch.cat([likeliest[:, rank] for rank in ranks])
        if stage.attack == "fab":
            reach = stage.reach or math.inf
            points = ball.project(fab(target, x, y, goal, ball, start, stage.steps, reach), x)
        elif stage.attack == "narrowing":
            given = target, x, y, ball, start, stage.steps
            points = narrowing(*given, MISTAKE_BY_GOAL, goal, stage.reach, stage.fade)[0]
        else:
            points = search(target, x, y, ball, start, stage.steps, pace, MISTAKE_BY_GOAL, goal)[0]
        return best_of(points.split(len(rows)), lambda p: margin(target.logits(p), self.y[rows]))

    def run(self, stage: Stage, generator: torch.Generator) -> None:
        """Rank the images by how close they came to breaking, and attack them in groups.

        The search moves on to the next group only if it broke an image in the harder half of
        this one.
        """
        standing, self._searched = self._open().nonzero()[:, 0], True
        rows = standing[~self.skip[standing]]
        if len(rows) == 0 or self.ball.size == 0 or min(stage.ranks) >= self.target.classes - 1:
            return
        # Skipped images count toward the group's size, so that skipping them costs no strength.
        size = max(_SMALLEST_GROUP, math.ceil(stage.share * len(standing)))
        if stage.attack != "square":  # which fills an accelerator with its proposals
            size = max(size, self.target.backend.copies(self.x[:1], _ACCELERATOR_GROUP))
        for group in rows[self.lead[rows].argsort(descending=True, stable=True)].split(size):
            hit = self._judge(stage.attack, group, self._attack(stage, group, generator))
            if not hit[size // 2 :].any():
                break

    def conclude(self) -> None:
        """Judge a randomised model on fresh draws, which played no part in choosing the points."""
        if self.target.randomised:
            self.right = self.target.verdict(self.worst, self.y)[0]
            self._attacks.append("apgd")
            breaker = self._breaker.where(self._breaker > 0, len(self._attacks))
            self._breaker = breaker * (self.right <= 0.5)
