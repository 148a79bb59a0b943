"""Which attacks the audit runs, in which order, and on how many of the images."""

from dataclasses import dataclass
from typing import Literal

from defend.errors import look_up

Effort = Literal["default", "full"]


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
_FULL = [
    *_DEFAULT,
    *_targeted(range(9), 15, 0.6),
    Stage("apgd", 100, 0.2),
    *_targeted(range(9), 60, 0.1),
    Stage("square", 600, 0.5, fresh=False),
    Stage("square", 2000, 0.1),
    Stage("square", 4000, 0.06, fresh=False),
]
# Each step costs several draws here, and a random search cannot tell a gain from luck.
_RANDOMISED = [
    Stage("apgd", 20, 1.0, fresh=False),
    Stage("apgd", 30, 0.4),
    *_targeted(range(3), 15, 0.3),
]
_RANDOMISED_FULL = [
    *_RANDOMISED,
    *_targeted(range(9), 20, 0.4),
    Stage("apgd", 100, 0.5, fresh=False),
]


def stages_for(effort: Effort, *, randomised: bool) -> list[Stage]:
    plans = {"default": (_DEFAULT, _RANDOMISED), "full": (_FULL, _RANDOMISED_FULL)}
    return look_up("effort", effort, plans)[randomised]
