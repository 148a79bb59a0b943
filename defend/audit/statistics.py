"""How far a measured accuracy can be trusted."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from torch import Tensor

from defend.errors import require

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Accuracy:
    """A share of `n` images, with its 95% interval."""

    value: float
    n: int
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2%} (95% interval {self.low:.1%} to {self.high:.1%}, n = {self.n})"


def wilson(successes: float, n: int) -> Accuracy:
    """Wilson's score interval, which stays sound near 0% and 100%."""
    p, pseudo = min(1.0, max(0.0, successes / n)), _Z**2 / n
    centre = (p + pseudo / 2) / (1 + pseudo)
    half = _Z * math.sqrt((p * (1 - p) + pseudo / 4) / n) / (1 + pseudo)
    return Accuracy(p, n, max(0.0, min(p, centre - half)), min(1.0, max(p, centre + half)))


def share(right: Tensor) -> Accuracy:
    return wilson(float(right.double().sum()), len(right))


@dataclass(frozen=True)
class Curve:
    """Accuracy on `n` images at each ε, with the ends of its 95% interval."""

    epsilons: list[float]
    accuracy: list[float]
    n: int
    low: list[float]
    high: list[float]

    def at(self, eps: float) -> Accuracy:
        """The accuracy at one of its `epsilons`."""
        require(eps in self.epsilons, f"The curve has no ε = {eps}, but only {self.epsilons}.")
        i = self.epsilons.index(eps)
        return Accuracy(self.accuracy[i], self.n, self.low[i], self.high[i])


def curve(epsilons: list[float], right: Tensor) -> Curve:
    """From `right` (N, len(epsilons)): whether each image is classified correctly at each ε."""
    return curve_of(epsilons, [share(column) for column in right.T])


def curve_of(epsilons: list[float], shares: list[Accuracy]) -> Curve:
    values, low, high = ([getattr(s, end) for s in shares] for end in ("value", "low", "high"))
    return Curve(epsilons, values, shares[0].n, low, high)


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p-value for two models, from the images on which they disagree."""
    n, ways, tail = only_first + only_second, 1, 0
    for k in range(min(only_first, only_second) + 1):
        tail, ways = tail + ways, ways * (n - k) // (k + 1)
    return min(1.0, 2 * tail / (1 << n))


def holm(chances: list[float]) -> list[float]:
    """p-values adjusted for making all these tests at once."""
    adjusted, largest = [0.0] * len(chances), 0.0
    for rank, i in enumerate(sorted(range(len(chances)), key=chances.__getitem__)):
        adjusted[i] = largest = max(largest, min(1.0, (len(chances) - rank) * chances[i]))
    return adjusted
