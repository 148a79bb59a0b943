"""The one rule that judges a claim."""

import math

import numpy as np
import pytest

from defend.claims.claim import Claim
from defend.claims.evidence import Sample, rounding, sampling_margin, student


def share(value, n=10_000, first=0):
    """A model that counts on this share of the images, from image `first` on."""
    return Sample(value, np.roll(np.arange(n) < round(value * n), first).astype(float).tolist())


def judged(paper, seeds, trained=True, **rule):
    claim = Claim(name="c", variant="v", measure={"name": "clean_error"}, paper=paper, **rule)
    return claim.judged(seeds, trained=trained)


def test_the_parts_equal_their_tables():
    expected = {1: 12.706, 2: 4.303, 4: 2.776, 9: 2.262, 30: 2.042}
    assert {k: student(k) for k in expected} == pytest.approx(expected, abs=0.002)
    assert [*map(rounding, (0.01, 0.2, 0.9948, 0.0, 10.0))] == pytest.approx(
        [5e-4, 5e-3, 5e-5, 0, 0.5]
    )
    assert sampling_margin([share(0.5, 100)], 0.5) == pytest.approx(0.098)


def test_the_tolerance_joins_seeds_images_and_rounding():
    low, high = judged(0.894, [share(v) for v in (0.88, 0.89, 0.9)])["accepted"]
    expected = math.hypot(4.303 * 0.01 * math.sqrt(4 / 3), 1.96 * math.sqrt(0.894 * 0.106 / 1e4))
    assert (high - low) / 2 == pytest.approx(expected + 0.0005)


@pytest.mark.parametrize(
    ("paper", "values", "rule", "verdict"),
    [
        (0.0094, [0.009, 0.0095, 0.01, 0.01, 0.0105], {}, "reproduced"),
        (0.0094, [0.014, 0.0145, 0.015], {}, "differs"),
        (0.0869, [0.07, 0.12, 0.16], {}, "inconclusive"),  # too spread out to fail
        (0.0869, [0.0, 0.001, 0.002], {}, "differs"),
        (0.885, [0.883], {}, "reproduced"),
        (0.885, [0.87], {}, "inconclusive"),  # another seed might agree
        (0.885, [0.87], {"trained": False}, "differs"),
        (0.885, [0.7], {}, "differs"),
        (0.5, [0.3, 0.6], {"tolerance": 0.1}, "reproduced"),
        (0.5, [0.3, 0.6], {"tolerance": 0.01}, "differs"),
        (0.5, [0.25], {"at_most": 0.2}, "differs"),
        (0.5, [0.25], {"at_least": 0.2}, "reproduced"),
        (0.5, [0.203], {"at_least": 0.2}, "inconclusive"),
        (0.5, [], {"at_least": 0.2}, "not run"),
    ],
)
def test_verdicts(paper, values, rule, verdict):
    assert judged(paper, [*map(share, values)], **rule)["verdict"] == verdict


def test_a_figure_that_is_undefined_differs():
    assert judged(0.5, [Sample(0.5), Sample(math.nan)])["verdict"] == "differs"


def test_a_difference_is_paired_and_needs_several_seeds():
    def verdict(seeds, first):
        gain = share(0.0098, first=first).relative(share(0.0111), ratio=False)
        return judged(-0.001, [gain] * seeds, minus="other", at_most=0)["verdict"]

    assert verdict(3, first=0) == "reproduced"  # 13 images mended, and none spoilt
    assert verdict(3, first=5000) == "inconclusive"  # 111 mended, and 98 spoilt
    assert verdict(1, first=0) == "inconclusive"


def test_a_true_claim_is_seldom_called_different():
    random, verdicts = np.random.default_rng(0), []
    for _ in range(300):
        paper, *seeds = random.normal(1, 0.02, 5)
        claim = Claim(name="c", variant="v", measure={"name": "rho"}, paper=float(paper))
        verdicts.append(claim.judged([*map(Sample, seeds)])["verdict"])
    assert 0.02 < verdicts.count("differs") / 300 < 0.09


def test_a_ratio_errs_as_resampling_says():
    random = np.random.default_rng(0)
    below = random.uniform(1, 2, 500)
    above = 1.5 * below + random.normal(0, 0.3, 500)
    own, other = (Sample(values.mean(), values.tolist()) for values in (above, below))
    rows = random.integers(500, size=(2000, 500))
    expected = 1.96 * (above[rows].mean(1) / below[rows].mean(1)).std()
    assert sampling_margin([own.relative(other, ratio=True)]) == pytest.approx(expected, rel=0.06)
