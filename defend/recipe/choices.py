"""The objectives, attacks and measures that a recipe names: built in, or the user's own."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from defend import plugins
from defend.audit.own_attacks import OwnAttack
from defend.claims.evidence import Sample
from defend.claims.measures import MEASURES, Subject
from defend.errors import look_up, require
from defend.recipe.tables import Table, checked
from defend.threats.box import Bounds
from defend.training.extensions import OBJECTIVES, FromFunction
from defend.training.objectives import Objective

_GIVEN = 4  # an objective or an attack is given the model, x, y and the threat


def _found(table: Table | str, kind: str, known: dict[str, Any]) -> tuple[str, Any, Table]:
    """The full name that a table gives, what it stands for, and the table's other keys."""
    options = {"name": table} if isinstance(table, str) else dict(table)
    name = str(options.pop("name", ""))
    if not plugins.is_plugin(name):
        require(known, f"Name an {kind} of your own as file.py:name or module:name, not {name!r}.")
        return name.lower(), look_up(kind, name.lower(), known), options
    found = plugins.resolve(name, kind)
    require(callable(found), f"{name} is not a function.")
    return plugins.absolute(name), found, options


def _positional(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


def _keywords(name: str, function: Any, options: Table, kind: str) -> Table:
    require(
        _positional(function) >= _GIVEN,
        f"The {kind} {name} must take four arguments: model, x, y and threat.",
    )
    return checked(options, function, kind, skip=_GIVEN)


def objective(table: Table, bounds: Bounds) -> tuple[str, Objective]:
    name, found, options = _found(table, "objective", OBJECTIVES)
    if isinstance(found, type) and issubclass(found, Objective):
        return name, found(**checked(options, found, "objective") | {"bounds": bounds})
    common: Table = {key: options.pop(key) for key in ("eps", "union") if key in options}
    common = checked({"eps": "none"} | common, Objective, "objective") | {"bounds": bounds}
    own = _keywords(name, found, options, "objective")
    return name, FromFunction(**common, function=found, options=own)


def attack(table: Table | str) -> Table:
    """With its full name, and its options checked."""
    name, found, options = _found(table, "attack", {})
    return {"name": name, **_keywords(name, found, options, "attack")}


def attack_function(table: Table) -> OwnAttack:
    _, found, options = _found(table, "attack", {})
    return partial(found, **options)


def _sample(result: Any) -> Sample:
    (_, first), *rest = result.items() if isinstance(result, dict) else [("", result)]

    def values(figure: Any) -> torch.Tensor:
        return torch.as_tensor(figure, dtype=torch.float64, device="cpu").detach().flatten()

    each, beside = values(first), {str(key): float(values(v).nanmean()) for key, v in rest}
    return Sample(float(each.nanmean()), each.tolist() if len(each) > 1 else None, beside)


def measure(table: Table) -> tuple[Table, Callable[[Subject], Sample]]:
    """The table with its options checked, and the function that takes the measure.

    A user's measure takes a `Subject`, or else the model, x and y. It returns a number or a
    tensor with one for each image, or a dict of those in which the first is judged.
    """
    name, found, options = _found(table, "measure", MEASURES)
    plain = name not in MEASURES and _positional(found) >= 3
    options = checked(options, found, "measure", skip=3 if plain else 1)

    def take(s: Subject) -> Sample:
        with nullcontext() if name in MEASURES else plugins.users_code(f"The measure {name}"):
            return _sample(found(s.model, s.x, s.y, **options) if plain else found(s, **options))

    return {"name": name, **options}, take
