"""A recipe's `[grid]`: every combination of some settings' values."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from defend.errors import require
from defend.recipe import tables
from defend.recipe.tables import Table

_MOST_POINTS = 1000


def _word(value: Any) -> str:
    """A value as part of a folder's name."""
    if isinstance(value, dict):
        return "+".join(f"{key}_{_word(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "x".join(map(_word, value)) or "none"
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return re.sub(r"[^\w.+-]+", "_", text)[-40:].strip("_")


def points(grid: Table, fixed: Table) -> Iterator[tuple[str, Table]]:
    """The ending of each combination's name, and its values. What is `fixed` is not varied."""
    taken = [f"{key.lower()}." for key in tables.dotted(fixed)]
    grid = {k: v for k, v in grid.items() if not any(t.startswith(f"{k.lower()}.") for t in taken)}
    for key, values in grid.items():
        require(isinstance(values, list) and values, f"grid.{key} must list one value or more.")
        require(key.lower() != "seeds", "List the seeds as seeds = [...], outside the grid.")
        words = [_word(value).lower() for value in values]
        require(len(set(words)) == len(words), f"grid.{key} lists a value twice: {values}.")
    count = math.prod(map(len, grid.values()))
    require(count <= _MOST_POINTS, f"The grid has {count:,} points; the limit is {_MOST_POINTS:,}.")
    last = [key.rpartition(".")[2] for key in grid]
    names = [word if last.count(word) == 1 else key for word, key in zip(last, grid, strict=True)]
    for values in itertools.product(*grid.values()):
        parts = (f"-{name}_{_word(value)}" for name, value in zip(names, values, strict=True))
        yield "".join(parts), dict(zip(grid, values, strict=True))
