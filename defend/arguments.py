"""Errors that name a misspelt argument, or a value of the wrong kind.

A setting that was read from a file is often text: `"1e-3"` is no number, and `"false"` is true.
"""

import functools
import inspect
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, SupportsFloat, SupportsIndex, get_args, get_origin

from defend.errors import DefendError, unknown

# What stands for each declared type, so that NumPy's and torch's numbers do too.
_KINDS: dict[Any, tuple[Any, str]] = {
    int: (SupportsIndex, "a whole number"),
    float: (SupportsFloat, "a number"),
    bool: (SupportsFloat, "True or False"),
    str: (str, "text"),
    Literal: (str, "a name"),
    Callable: (Callable, "a function"),
    NoneType: (NoneType, "None"),
}


def check_kind(name: str, value: Any, declared: Any) -> None:
    """Types other than the plain ones are left to the code that uses them."""
    options = get_args(declared) if isinstance(declared, UnionType) else (declared,)
    kinds = [_KINDS.get(get_origin(option) or option, (object, "")) for option in options]
    if not any(isinstance(value, kind) for kind, _ in kinds):
        wanted = " or ".join(words for _, words in kinds)
        raise DefendError(f"{name} must be {wanted}, not {value!r}.")


def checked[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with the name and the kind of each keyword checked."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checking(*args: P.args, **keywords: P.kwargs) -> T:
        for name, value in keywords.items():
            if name not in known:
                raise unknown("setting", name, known)
            check_kind(name, value, known[name].annotation)
        return function(*args, **keywords)

    return checking
