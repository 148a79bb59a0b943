"""TOML tables: reading, overriding, and checking them against the code that they configure."""

import inspect
import tomllib
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import pydantic

from defend.errors import DefendError, require, unknown
from defend.plugins import users_code
from defend.threats.box import Bounds, Box
from defend.threats.budgets import as_threat

Table = dict[str, Any]
_CHOICES = ("data", "model", "objective", "measure")
_MODEL_KEYS = ("name", "weights", "start", "pretrained", "mean", "std")
_KEPT = ("eps", "start", "validation", "classes", "attack")  # they fit any `name`


def dotted(table: Table) -> Table:
    """Nested tables as one, with keys such as `train.epochs`."""
    flat: Table = {}
    for key, value in table.items():
        inner = dotted(value) if isinstance(value, dict) else {}
        flat |= {f"{key}.{name}": item for name, item in inner.items()} or {key: value}
    return flat


def nested(key: str, value: Any) -> Table:
    """The table that sets one dotted key."""
    for part in reversed(key.strip().split(".")):
        value = {part.strip("\"'"): value}
    return _folded(value)


def parsed(assignment: str) -> tuple[str, Any]:
    """The two sides of `KEY=VALUE`. The value is TOML, and a bare word is a string."""
    key, equals, text = assignment.partition("=")
    require(key and equals, f"Expected KEY=VALUE, as in train.epochs=3, not {assignment!r}.")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text


def _folded(table: Table, within: str = "") -> Table:
    """Keys in lower case, but for the user's own names: variants, and a factory's arguments.

    `data = "mnist"` becomes `data.name = "mnist"`, and so for the other choices.
    """
    result: Table = {}
    for key, value in table.items():
        own = within == "variants" or (within == "model" and key.lower() not in _MODEL_KEYS)
        name = key if own else key.lower()
        require(name not in result, f"The key {name!r} is given twice.")
        inner = "" if within == "variants" else "model" if own else name
        if name == "grid" and not within and isinstance(value, dict):
            result[name] = dotted(value)
        elif isinstance(value, dict):
            result[name] = _folded(value, inner)
        elif name in ("claims", "figures") and isinstance(value, list):
            result[name] = [_folded(claim) if isinstance(claim, dict) else claim for claim in value]
        else:
            is_short = not within and name in _CHOICES and isinstance(value, str)
            result[name] = {"name": value} if is_short else value
    return result


def read(path: Path) -> Table:
    require(
        path.stat().st_size <= 1 << 20, f"{path} is too large for a recipe; the limit is 1 MiB."
    )
    try:
        return _folded(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DefendError(f"{path} is not a TOML file in UTF-8: {error}.") from error


def number(text: str, name: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text.replace(" ", ""))) if "/" in text else float(text)
    except (ValueError, ZeroDivisionError) as error:
        raise DefendError(f"{name} must be a number such as 0.3 or 8/255, not {text!r}.") from error


def _numbers(value: Any, name: str) -> Any:
    """A number, text that spells one, or lists of those."""
    if isinstance(value, list | tuple):
        return tuple(_numbers(item, name) for item in value)
    require(isinstance(value, int | float | str), f"{name} must be a number, not {value!r}.")
    return number(value, name) if isinstance(value, str) else float(value)


def budget(value: Any, name: str) -> Any:
    """`0.3`, `8/255`, `l2=2`, `linf=0.3,l2=2`, a table like that, or a list for the features."""
    if isinstance(value, str) and "=" in value:
        pairs = [part.partition("=")[::2] for part in value.split(",")]
        require(len(dict(pairs)) == len(pairs), f"{name} names a norm twice: {value}.")
        value = {norm.strip(): size for norm, size in pairs}
    if isinstance(value, dict):
        return as_threat({norm: _numbers(size, name) for norm, size in value.items()}).spec
    listed = isinstance(value, str) and "," in value
    require(
        not (listed and value.startswith("0,")),
        f"{name} needs a decimal point, or for a list brackets: {value!r}.",
    )
    return as_threat(_numbers(value.strip("[]").split(",") if listed else value, name)).spec


def bounds(value: Any, name: str) -> Bounds:
    """`none`, or a low and a high: each a number, a list for the features, or `none` for open."""
    ends = value.strip("[]()").split(",") if isinstance(value, str) else value
    if isinstance(value, str) and value.lower() == "none":
        return None
    require(
        isinstance(ends, list | tuple) and len(ends) == 2,
        f"{name} is LOW,HIGH or none, not {value!r}.",
    )
    return Box.of(
        [None if str(end).strip().lower() == "none" else _numbers(end, name) for end in ends]
    ).spec


def overrides(assignments: Iterable[str]) -> Table:
    """The table that `KEY=VALUE` arguments spell."""
    table: Table = {}
    for assignment in assignments:
        table = merged(table, nested(*parsed(assignment)))
    return table


def merged(base: Table, change: Table) -> Table:
    """`base` with `change` laid over it. Where a table's `name` changes, its options go."""
    result = dict(base)
    if (
        "name" in base
        and str(change.get("name", base["name"])).lower() != str(base["name"]).lower()
    ):
        result = {key: value for key, value in base.items() if key in _KEPT}
    for key, value in change.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict) and key != "eps"
        result[key] = merged(result[key], value) if both else value
    return result


def _typed(value: Any, key: str, kind: Any, name: str) -> Any:
    """`value` as the type `kind`. Budgets and bounds have spellings of their own."""
    untyped, given = kind in (Any, inspect.Parameter.empty), value
    if (
        isinstance(value, str)
        and value.lower() == "none"
        and (untyped or NoneType in get_args(kind))
    ):
        return None  # TOML has no null
    if untyped:
        return {"eps": budget, "bounds": bounds}.get(key, lambda value, _: value)(value, name)
    if isinstance(value, str) and key == "eps":
        given = number(value, name)
    elif isinstance(value, str) and "Literal" in str(kind) and repr(value) not in str(kind):
        given = value.lower()
    try:
        return pydantic.TypeAdapter(kind).validate_python(given)
    except pydantic.ValidationError as error:
        raise DefendError(f"{name} = {value!r}: {error.errors()[0]['msg']}.") from error
    except pydantic.PydanticUserError as error:
        raise DefendError(f"{name} has the type {kind}, which a recipe cannot give.") from error


def checked(table: Table | None, target: Callable[..., Any], where: str, skip: int = 0) -> Table:
    """`table` as arguments for `target`: of the types that it declares, with its defaults."""
    prefix = f"{where}." if where else ""
    with users_code(f"Reading the types of {where}"):
        declared = list(inspect.signature(target, eval_str=True).parameters.values())[skip:]
    parameters = {
        p.name.lower(): p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    arguments = {p.name: p.default for p in parameters.values()}
    for spelt, value in (table or {}).items():
        if parameter := parameters.get(key := spelt.lower()):
            arguments[parameter.name] = _typed(value, key, parameter.annotation, prefix + key)
        elif any(p.kind == p.VAR_KEYWORD for p in declared):
            arguments[spelt] = value
        else:
            raise unknown("key", prefix + spelt, [prefix + name for name in parameters])
    for key, value in arguments.items():
        require(value is not inspect.Parameter.empty, f"{prefix}{key} is missing.")
    return arguments
