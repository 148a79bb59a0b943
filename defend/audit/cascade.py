"""The cascade of attacks behind `robust_accuracy`."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from defend.attacks.apgd import apgd
from defend.attacks.classifier import Classifier
from defend.attacks.geometry import project, uniform
from defend.attacks.margins import margin, rivals
from defend.attacks.square import square

Effort = Literal["default", "full"]
ATTACKS = ("clean", "fgsm", "deepfool", "apgd", "apgd-targeted", "square")
UNBROKEN = -1
_SMALLEST_GROUP = 12


@dataclass(frozen=True)
class Stage:
    """One attack, on the `share` of the surviving images that have come closest to breaking."""

    attack: Literal["apgd", "apgd-targeted", "square"]
    steps: int
    share: float
    rank: int = 0  # the target, counted from the likeliest wrong class
    fresh: bool = True  # start from a random point, not from the image's worst so far


def _targeted(ranks: range, steps: int, share: float) -> list[Stage]:
    return [Stage("apgd-targeted", steps, share, rank) for rank in ranks]


_DEFAULT = [
    Stage("apgd", 10, 1.0, fresh=False),
    Stage("apgd", 30, 0.3),
    *_targeted(range(3), 15, 0.3),
    *_targeted(range(3, 9), 15, 0.15),
    Stage("square", 100, 1.0, fresh=False),
    Stage("square", 500, 0.2, fresh=False),
    Stage("square", 1500, 0.06, fresh=False),
]
STAGES: dict[str, list[Stage]] = {
    "default": _DEFAULT,
    "full": [
        *_DEFAULT,
        *_targeted(range(9), 15, 0.6),
        Stage("apgd", 100, 0.2),
        *_targeted(range(9), 60, 0.1),
        Stage("square", 600, 0.5, fresh=False),
        Stage("square", 2000, 0.1),
        Stage("square", 4000, 0.06, fresh=False),
    ],
}


class Audit:
    """The worst input found within `eps` of each image in a block, and the attack that broke it."""

    def __init__(self, net: Classifier, x: Tensor, y: Tensor, eps: float, safe: Tensor) -> None:
        """`safe` marks the certified images, which the long searches skip."""
        self.net, self.x, self.y, self.eps, self.safe = net, x, y, eps, safe
        self.worst = x.clone()
        self.lead = x.new_full((len(x),), -math.inf)
        self.broken_by = torch.full_like(y, UNBROKEN)
        self.offer("clean", x)

    def unbroken(self) -> Tensor:
        return (self.broken_by == UNBROKEN).nonzero()[:, 0]

    def offer(self, attack: str, points: Tensor, where: Tensor | None = None) -> None:
        """Try another attack's `points`, one for each image or only `where` says."""
        rows = self.unbroken()
        rows = rows if where is None else rows[where[rows]]
        inside = project(points[rows], self.x[rows], self.eps, math.inf, self.net.bounds)
        self._judge(attack, rows, inside)

    def _judge(self, attack: str, rows: Tensor, points: Tensor) -> Tensor:
        """Only the user's own model decides a hit."""
        logits = self.net.exact(points)
        hit, lead = self.net.predict(points, logits) != self.y[rows], margin(logits, self.y[rows])
        worse = hit | (lead > self.lead[rows])
        self.worst[rows[worse]], self.lead[rows[worse]] = points[worse], lead[worse]
        self.broken_by[rows[hit]] = ATTACKS.index(attack)
        return hit

    def _attack(self, stage: Stage, rows: Tensor, generator: torch.Generator) -> Tensor:
        net, x, y, eps, start = self.net, self.x[rows], self.y[rows], self.eps, self.worst[rows]
        if stage.fresh:
            start = project(x + eps * uniform(x, generator), x, eps, math.inf, net.bounds)
        if stage.attack == "square":
            return square(net, x, y, eps, start, stage.steps, generator)
        target = None
        if stage.attack == "apgd-targeted":
            target = rivals(net.logits(x), y).topk(stage.rank + 1).indices[:, -1]
        return apgd(net, x, y, eps, start, stage.steps, target)

    def run(self, stage: Stage, generator: torch.Generator) -> None:
        """Attack the closest group, then the next for as long as hits reach a group's far half."""
        rows = self.unbroken()
        rows = rows[~self.safe[rows]]
        if len(rows) == 0 or self.eps == 0 or stage.rank >= self.net.classes - 1:
            return
        # Certified images count toward the group's size, so that skipping them costs no strength.
        size = max(_SMALLEST_GROUP, math.ceil(stage.share * len(self.unbroken())))
        for group in rows[self.lead[rows].argsort(descending=True, stable=True)].split(size):
            hit = self._judge(stage.attack, group, self._attack(stage, group, generator))
            if not hit[size // 2 :].any():
                break
