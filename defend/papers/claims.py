"""A paper's claims, and the verdict on each."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from defend.errors import require
from defend.papers.measures import SHARES, VALUE, Figures
from defend.reporting.record import finite
from defend.storage.files import Record


@dataclass(frozen=True)
class Claim:
    """The mean over seeds of `measure` on `variant` should come close enough to `paper`."""

    name: str
    variant: str
    measure: dict[str, Any]
    paper: float
    tolerance: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    source: str | None = None  # the variant that examples are made on
    minus: str | None = None  # judge the difference from this variant, seed by seed
    over: str | None = None  # or the ratio to it

    def __post_init__(self) -> None:
        rules = [rule for rule in (self.tolerance, self.at_least, self.at_most) if rule is not None]
        require(len(rules) == 1, f"Claim {self.name!r} needs one of tolerance, at_least, at_most.")
        require(not (self.minus and self.over), f"Claim {self.name!r} has both minus and over.")

    @property
    def variants(self) -> list[str]:
        return [name for name in (self.variant, self.source, self.minus, self.over) if name]

    @property
    def accepted(self) -> tuple[float, float]:
        if self.tolerance is not None:
            return self.paper - self.tolerance, self.paper + self.tolerance
        low = -math.inf if self.at_least is None else self.at_least
        return low, math.inf if self.at_most is None else self.at_most

    def relative(self, own: Figures, other: Figures) -> Figures:
        if self.minus:
            return {key: own[key] - other[key] for key in own}
        return {key: own[key] / (other[key] or math.nan) for key in own}

    def judged(self, seeds: list[Figures]) -> Record:
        """The claim's entry in `results.json`, from the figures of each finished seed."""
        values = [figures[VALUE] for figures in seeds]
        means = {key: statistics.fmean(f[key] for f in seeds) for key in (seeds or [{}])[0]}
        mean, (low, high) = means.pop(VALUE, math.nan), self.accepted
        met = low - 1e-12 <= mean <= high + 1e-12
        has_spread = len(values) > 1 and math.isfinite(mean)
        return {
            "name": self.name,
            "paper": self.paper,
            "accepted": [finite(low), finite(high)],
            "measured": finite(mean),
            "spread": statistics.stdev(values) if has_spread else None,
            "values": [finite(value) for value in values],
            "beside": {key: finite(value) for key, value in means.items()},
            "is_share": self.measure["name"] in SHARES and not self.over,
            "verdict": "not run" if not seeds else "reproduced" if met else "differs",
        }
