"""What seeds and test images say about a figure, and how far that can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from statistics import fmean, stdev

import numpy as np

Z = 1.96  # every interval here is a two-sided one of 95%
_T_OF_FEW = {1: 12.706, 2: 4.303, 3: 3.182}


@dataclass(frozen=True)
class Sample:
    """One model's figure. `each` has a value for each image, if the figure is their mean."""

    value: float
    each: Sequence[float] | None = None
    beside: dict[str, float] = field(default_factory=dict)

    def relative(self, other: Sample, *, ratio: bool) -> Sample:
        """The difference from `other` or the ratio to it, paired image by image."""

        def joined(own: float, theirs: float) -> float:
            return own / (theirs or math.nan) if ratio else own - theirs

        value, each = joined(self.value, other.value), None
        if self.each is not None and other.each is not None and len(self.each) == len(other.each):
            own, theirs = np.array(self.each), np.array(other.each)
            # To first order, a ratio of means errs as the mean of these does.
            each = (own - value * theirs) / (other.value or math.nan) if ratio else own - theirs
        beside = {key: joined(self.beside[key], other.beside[key]) for key in self.beside}
        return Sample(value, None if each is None else each.tolist(), beside)


def student(freedom: int) -> float:
    """Student's t for a 95% interval, from Fisher's series."""
    terms = (Z, 2.3723, 2.8227, 2.5561, 1.5897)
    return _T_OF_FEW.get(freedom) or sum(term / freedom**i for i, term in enumerate(terms))


def seed_margin(samples: Sequence[Sample]) -> float:
    """How far one further seed may lie from the true mean. One seed cannot tell, and gives 0."""
    values = [sample.value for sample in samples]
    return student(len(values) - 1) * stdev(values) if len(values) > 1 else 0.0


def sampling_margin(samples: Sequence[Sample], share: float | None = None) -> float:
    """How far other test images could move the mean. A `share` has the binomial variance."""
    rows = [np.array(sample.each) for sample in samples if sample.each is not None]
    if len({len(row) for row in rows}) == 1:  # the same images, so the seeds' own luck averages out
        rows = [np.mean(rows, 0)]
    rows = [known for row in rows if len(known := row[np.isfinite(row)]) > 1]
    variances = (row.var(ddof=1) if share is None else share * (1 - share) for row in rows)
    errors = [math.sqrt(v / len(row)) for v, row in zip(variances, rows, strict=True)]
    return Z * fmean(errors) if errors else 0.0


def rounding(figure: float) -> float:
    """Half the last digit of a printed figure, which is taken to have at least two."""
    printed = Decimal(repr(figure)).normalize()
    last = min(int(printed.as_tuple().exponent), printed.adjusted() - 1)
    return 0.5 * 10.0**last if figure else 0.0
