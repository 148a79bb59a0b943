"""Which attacks the audit runs, in which order, and on how many of the images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from defend.errors import look_up
from defend.targets.target import Target
from defend.threats.threat import Ball

Effort = Literal["default", "full"]


@dataclass(frozen=True)
class Stage:
    """One attack, on the `share` of the surviving images that have come closest to breaking."""

    attack: Literal["apgd", "apgd-targeted", "narrowing", "fab", "square"]
    steps: int
    share: float
    # The classes to aim for, counted from the likeliest wrong one. They run side by side.
    ranks: tuple[int, ...] = (0,)
    fresh: bool = True  # start from a random point, not from the image's worst so far
    reach: float | None = None  # in budgets: how far FAB may stray, or where narrowing begins
    fade: float = 0.0  # the share of contrast that narrowing takes away at first


def _targeted(ranks: Iterable[int], steps: int, share: float) -> list[Stage]:
    return [Stage("apgd-targeted", steps, share, (rank,)) for rank in ranks]


_BOX = [
    Stage("apgd", 10, 1.0, fresh=False),
    Stage("apgd", 30, 0.3),
    *_targeted(range(3), 15, 0.3),
    *_targeted(range(3, 9), 15, 0.15),
    Stage("square", 100, 1.0, fresh=False),
    Stage("square", 500, 0.2, fresh=False),
    Stage("square", 1500, 0.06, fresh=False),
]
_BOX_FURTHER = [
    *_targeted(range(9), 15, 0.6),
    Stage("apgd", 100, 0.2),
    *_targeted(range(9), 60, 0.1),
    Stage("square", 600, 0.5, fresh=False),
    Stage("square", 2000, 0.1),
    Stage("square", 4000, 0.06, fresh=False),
]
# Where features share a budget, the hard part is to choose the few that get it.
_ROUND = [
    Stage("apgd", 15, 1.0, fresh=False),
    Stage("fab", 30, 1.0),
    Stage("fab", 30, 0.3, (0, 1, 2), reach=3),
    Stage("narrowing", 30, 0.15, (0, 1, 2)),
    Stage("narrowing", 30, 0.15, (0, 1, 2), reach=3, fade=0.75),
    Stage("fab", 30, 0.2, (1, 2, 3, 4)),
    Stage("square", 100, 0.2, fresh=False),
]
_ROUND_FURTHER = [
    Stage("fab", 50, 0.2, (0, 1, 5, 6, 7, 8)),
    Stage("fab", 50, 0.15, (0, 1, 2, 3, 4, 5), reach=3),
    Stage("narrowing", 40, 0.1, (0, 1, 2, 3, 4, 5, 6, 7, 8)),
    Stage("narrowing", 40, 0.2, (0, 1, 2, 3, 4), fade=0.85),
    Stage("narrowing", 40, 0.15, (0, 1, 2, 3), reach=4, fade=0.5),
    Stage("square", 300, 0.1, fresh=False),
    Stage("apgd", 50, 0.1, fresh=False),
]
_SPARSE = [
    Stage("apgd", 15, 1.0, fresh=False),
    Stage("narrowing", 40, 0.5),
    Stage("narrowing", 40, 0.2, (0, 1, 2, 3)),
    Stage("narrowing", 30, 0.15, (0, 1, 2), reach=7, fade=0.75),
    Stage("fab", 30, 0.3, (0, 1)),
    Stage("square", 200, 0.2, fresh=False),
    Stage("apgd", 30, 0.2, fresh=False),
]
_SPARSE_FURTHER = [
    Stage("narrowing", 40, 0.15, (1, 2, 3, 4, 5, 6, 7, 8)),
    Stage("fab", 50, 0.1, (0, 1, 2, 3, 4)),
    Stage("narrowing", 100, 0.1, (0, 0, 1, 1, 2, 3, 4)),
    Stage("narrowing", 40, 0.2, (0, 1, 2, 3, 4), fade=0.85),
    Stage("narrowing", 60, 0.15, (0, 1, 2, 3), reach=20),
    Stage("narrowing", 100, 0.1, (0, 0, 1, 1, 2, 3, 4), reach=10, fade=0.6),
    Stage("square", 500, 0.1, fresh=False),
    Stage("apgd", 50, 0.1, fresh=False),
]
# Each step costs several draws here, and a random search cannot tell a gain from luck.
_RANDOMISED = [
    Stage("apgd", 20, 1.0, fresh=False),
    Stage("narrowing", 30, 0.4),
    *_targeted(range(1, 3), 15, 0.3),
]
_RANDOMISED_FURTHER = [*_targeted(range(9), 20, 0.4), Stage("apgd", 100, 0.5, fresh=False)]
# A fitted network's gradient is only a guess, so the random search has more to find.
_BLIND = [Stage("square", 1000, 1.0), Stage("square", 3000, 0.5, fresh=False)]
PLANS = {
    "box": (_BOX, _BOX_FURTHER),
    "round": (_ROUND, _ROUND_FURTHER),
    "sparse": (_SPARSE, _SPARSE_FURTHER),
    "randomised": (_RANDOMISED, _RANDOMISED_FURTHER),
}


def _side_by_side(stages: list[Stage]) -> list[Stage]:
    """Neighbours that differ only in the classes that they aim for become one stage."""
    return [
        replace(kind, ranks=tuple(rank for stage in alike for rank in stage.ranks))
        for kind, alike in groupby(stages, lambda stage: replace(stage, ranks=()))
    ]


def stages_for(ball: Ball, effort: Effort, target: Target) -> list[Stage]:
    usual, further = PLANS["randomised" if target.randomised else ball.plan]
    if target.source == "fitted" and not target.randomised:
        usual = usual + _BLIND
    stages = look_up("effort", effort, {"default": usual, "full": usual + further})
    return stages if target.backend.reads_freely else _side_by_side(stages)
