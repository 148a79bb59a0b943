"""A paper's claim, and the verdict on it. docs/reproductions.md states the rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from defend.claims.evidence import Sample, rounding, sampling_margin, seed_margin
from defend.claims.measures import SHARES
from defend.errors import require
from defend.reporting.record import finite
from defend.storage.files import Record

_MATERIAL = 1 / 3  # of a figure: a tolerance that is any wider would let too much pass
_LEAST_MATERIAL = 0.0025  # for a share


@dataclass(frozen=True, kw_only=True)
class Models:
    """The variants that a measure or a drawing is given."""

    variant: str
    """The variant to measure or draw. If there is only one, it need not be named."""
    source: str | None = None
    """The variant that adversarial examples are made on. By default it is the same one."""
    also: tuple[str, ...] = ()
    """Further variants, whose models your own function finds in `Subject.also`."""

    @property
    def variants(self) -> list[str]:
        return [name for name in (self.variant, self.source, *self.also) if name]


@dataclass(frozen=True, kw_only=True)
class Drawing(Models):
    """One of the paper's figures, drawn from the first seed."""

    name: str
    """It is saved as `figures/paper-NAME`."""
    caption: str
    """What the report says beneath it."""
    draw: str
    """`file.py:name` of a function that takes a `Subject` and returns a Matplotlib figure."""


@dataclass(frozen=True, kw_only=True)
class Claim(Models):
    """The mean over seeds of `measure` on `variant` should come close enough to `paper`."""

    name: str
    """What the table calls the claim."""
    measure: dict[str, Any]
    """The name of a measure, or a table of its `name` and options."""
    paper: float
    """The paper's figure. A share is a fraction of 1."""
    tolerance: float | None = None
    """A fixed tolerance, for a figure that theory gives exactly. Otherwise leave it out."""
    at_least: float | None = None
    """Judge only whether the figure reaches this."""
    at_most: float | None = None
    """Judge only whether the figure stays at or below this."""
    minus: str | None = None
    """Judge the difference from this variant, paired by seed and by image."""
    over: str | None = None
    """Judge the ratio to this variant, paired in the same way."""
    share: bool | None = None
    """Whether a measure of your own lies between 0 and 1, and is shown in percent."""
    collapsed_below: float | None = None
    """Seeds with less robust accuracy than this are counted, and left out of the mean."""

    def __post_init__(self) -> None:
        rules = [rule for rule in (self.tolerance, self.at_least, self.at_most) if rule is not None]
        require(len(rules) <= 1, f"Claim {self.name!r} takes one of tolerance, at_least, at_most.")
        require(not (self.minus and self.over), f"Claim {self.name!r} has both minus and over.")
        require(math.isfinite(self.paper), f"Claim {self.name!r} needs a finite figure.")

    @property
    def variants(self) -> list[str]:
        return super().variants + [name for name in (self.minus, self.over) if name]

    @property
    def is_share(self) -> bool:
        return not self.over and (
            self.measure["name"] in SHARES if self.share is None else self.share
        )

    def _one_sided(self, seeds: Sequence[Sample], mean: float) -> tuple[float, float, str]:
        """The whole interval of the mean must lie on one side of the limit."""
        low = -math.inf if self.at_least is None else self.at_least
        high = math.inf if self.at_most is None else self.at_most
        margin = math.hypot(seed_margin(seeds) / math.sqrt(len(seeds)), sampling_margin(seeds))
        if low <= mean - margin + 1e-12 and mean + margin <= high + 1e-12:
            return low, high, "reproduced"
        return low, high, "inconclusive" if low - margin <= mean <= high + margin else "differs"

    def _two_sided(self, seeds: Sequence[Sample], mean: float, luck: bool) -> tuple[float, str]:
        """The paper's figure is taken as one further seed, on other images. `luck`: ours is too."""
        paper, gap = self.paper, abs(mean - self.paper)
        if self.tolerance is not None:
            return self.tolerance, "reproduced" if gap <= self.tolerance + 1e-12 else "differs"
        share = paper if self.is_share and not self.minus and 0 <= paper <= 1 else None
        of_seeds = seed_margin(seeds) * math.sqrt(1 + 1 / len(seeds))
        tolerance = math.hypot(of_seeds, sampling_margin(seeds, share)) + rounding(paper)
        material = _MATERIAL * abs(paper)
        if share is not None:
            material = max(_MATERIAL * min(share, 1 - share), _LEAST_MATERIAL)
        if gap <= tolerance:
            return tolerance, "reproduced" if tolerance <= material else "inconclusive"
        return tolerance, "inconclusive" if luck and gap <= material else "differs"

    def _verdict(self, seeds: Sequence[Sample], mean: float, trained: bool) -> tuple[Any, str]:
        if not math.isfinite(mean):
            return [None, None], "differs" if seeds else "not run"
        luck = trained and len(seeds) == 1
        if self.at_least is None and self.at_most is None:
            tolerance, verdict = self._two_sided(seeds, mean, luck)
            low, high = self.paper - tolerance, self.paper + tolerance
        else:
            low, high, verdict = self._one_sided(seeds, mean)
        # One pair of models cannot show that two methods differ.
        paired = luck and (self.minus or self.over) and self.tolerance is None
        return [finite(low), finite(high)], "inconclusive" if paired else verdict

    def judged(
        self, seeds: Sequence[Sample], *, trained: bool = True, collapsed: int = 0
    ) -> Record:
        """The claim's entry in `results.json`. Given weights are not `trained` from a seed."""
        values = [sample.value for sample in seeds]
        mean = fmean(values) if values else math.nan
        accepted, verdict = self._verdict(seeds, mean, trained)
        beside = (
            {key: fmean(s.beside[key] for s in seeds) for key in seeds[0].beside} if seeds else {}
        )
        return {
            "name": self.name,
            "paper": self.paper,
            "accepted": accepted,
            "measured": finite(mean),
            "spread": stdev(values) if len(values) > 1 and math.isfinite(mean) else None,
            "values": [finite(value) for value in values],
            "collapsed": collapsed,
            "beside": {key: finite(value) for key, value in beside.items()},
            "is_share": self.is_share,
            "verdict": "differs" if collapsed and not seeds else verdict,
        }
