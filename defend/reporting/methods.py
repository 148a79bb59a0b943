"""Runs that differ only in their seed, taken together. Nothing here imports torch."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from defend.storage.files import Record

Points = Iterable[tuple[float, float]]


@dataclass(frozen=True)
class Method:
    """One variant at one point of its grid."""

    name: str
    runs: list[Record]
    places: list[int]  # of those runs among all

    @property
    def first(self) -> Record:
        return self.runs[0]


def methods(runs: Sequence[Record]) -> list[Method]:
    """In the order of their first runs."""
    found: dict[str, Method] = {}
    for place, run in enumerate(runs):
        name = run.get("method") or run["name"]
        method = found.setdefault(json.dumps([name, run["threat"]]), Method(name, [], []))
        method.runs.append(run)
        method.places.append(place)
    return list(found.values())


def ranking(runs: Sequence[Record]) -> list[Method]:
    """By mean robust accuracy, from the highest down."""
    return sorted(methods(runs), key=lambda m: -fmean(run["robust_accuracy"] for run in m.runs))


def rows_of(results: Record) -> list[Method]:
    """The rows of every table of these results."""
    return (ranking if "comparison" in results else methods)(results["runs"])


def seeds_of(runs: Sequence[Record]) -> list[Method]:
    """Each run alone, with its seed in its name where that tells runs apart."""
    names = [run["name"] for run in runs]
    return [
        Method(name if names.count(name) == 1 else f"{name}, seed {run['seed']}", [run], [place])
        for place, (name, run) in enumerate(zip(names, runs, strict=True))
    ]


def mean_and_spread(values: Sequence[float]) -> tuple[float, float | None]:
    """The spread is the sample standard deviation. One value has none."""
    mean, count = fmean(values), len(values)
    return mean, math.dist(values, [mean] * count) / math.sqrt(count - 1) if count > 1 else None


def mean_curve(curves: Sequence[Points]) -> list[tuple[float, float, float]]:
    """Each position, with the mean and the spread of the curves that reach it."""
    if len(curves) == 1:
        return [(position, value, 0.0) for position, value in curves[0]]
    columns = defaultdict(list)
    for curve in curves:
        for position, value in curve:
            columns[position].append(value)
    points = ((position, *mean_and_spread(values)) for position, values in sorted(columns.items()))
    return [(position, mean, spread or 0.0) for position, mean, spread in points]
