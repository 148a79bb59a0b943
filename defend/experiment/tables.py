"""TOML tables: reading, overriding, and checking them against the code that they configure."""

import inspect
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import pydantic

from defend.errors import DefendError, require, unknown

Table = dict[str, Any]


def read(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DefendError(f"{path} is not a TOML file in UTF-8: {error}.") from error


def number(text: str, name: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text.replace(" ", ""))) if "/" in text else float(text)
    except (ValueError, ZeroDivisionError) as error:
        raise DefendError(f"{name} must be a number such as 0.3 or 8/255, not {text!r}.") from error


def overrides(assignments: Iterable[str]) -> Table:
    """The table that `KEY=VALUE` arguments spell. Keys are dotted; a bare word is a string."""
    table: Table = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        require(key and equals, f"Expected KEY=VALUE, as in train.epochs=3, not {assignment!r}.")
        value: Any = text
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {text}")["value"]
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        table = merged(table, value)
    return table


def merged(base: Table, change: Table) -> Table:
    """`base` with `change` laid over it. Where a table's `name` changes, only its `eps` stays."""
    result = dict(base)
    if change.get("name", base.get("name")) != base.get("name", change.get("name")):
        result = {key: value for key, value in base.items() if key == "eps"}
    for key, value in change.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def checked(table: Table | None, target: Callable[..., Any], where: str, skip: int = 0) -> Table:
    """`table` as arguments for `target`: of the types that it declares, with its defaults."""
    prefix = f"{where}." if where else ""
    parameters = dict(list(inspect.signature(target).parameters.items())[skip:])
    arguments = {name: parameter.default for name, parameter in parameters.items()}
    for key, value in (table or {}).items():
        if key not in parameters:
            raise unknown("key", prefix + key, [prefix + name for name in parameters])
        given = number(value, prefix + key) if key == "eps" and isinstance(value, str) else value
        try:
            arguments[key] = pydantic.TypeAdapter(parameters[key].annotation).validate_python(given)
        except pydantic.ValidationError as error:
            raise DefendError(f"{prefix}{key} = {value!r}: {error.errors()[0]['msg']}.") from error
    return arguments
