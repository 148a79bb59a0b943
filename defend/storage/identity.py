"""What decides a result. Only an equal identity resumes a run or reuses a measurement."""

import dis
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from defend.data.held import raw_bytes
from defend.plugins import is_own

Facts = dict[str, Any]
UNRECORDED = "unrecorded"  # stands for a fact that an older version did not store
_PLAIN = bool | int | float | str | None
_FIXED = (bool, int, float, str, type(None), tuple, FunctionType, partial)


def _flat(facts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in facts.items():
        if isinstance(value, dict) and (value or key == "sha256"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Identity:
    """Every setting, the seed, and digests of the data, the weights and the user's code.

    `defaults` names the built-in settings that were left alone. A stored identity that lacks one
    is from a version without that setting, which behaved as its default does.
    """

    facts: Facts
    defaults: frozenset[str] = frozenset()

    @property
    def key(self) -> str:
        return digest(self.facts)

    def difference(self, stored: Facts) -> str | None:
        """The first fact in which `stored` differs, in words."""
        old, new = dict(_flat(stored)), dict(_flat(json.loads(json.dumps(self.facts))))
        for key in sorted(old | new, key=lambda key: key.startswith("sha256.")):
            there, here = old.get(key, "not set"), new.get(key, "not set")
            if there not in (here, UNRECORDED) and (key in old or key not in self.defaults):
                changed = key.startswith("sha256.")
                return (
                    f"{key} differs, since that has changed"
                    if changed
                    else f"{key} is {there} there and {here} here"
                )
        return None


def left_alone(**sections: Any) -> frozenset[str]:
    """The dotted names of the fields of these dataclasses that have their default."""
    return frozenset(
        f"{section}.{field.name}"
        for section, settings in sections.items()
        if is_dataclass(settings)
        for field in fields(settings)
        if field.default is not MISSING
        and described(getattr(settings, field.name)) == described(field.default)
    )


def weights_digest(model: nn.Module) -> str:
    hashed = hashlib.sha256()
    for tensor in filter(torch.is_tensor, model.state_dict().values()):
        hashed.update(raw_bytes(tensor))
    return hashed.hexdigest()


def layers_digest(model: nn.Module) -> str:
    """Of the kinds and sizes of the layers, and of their settings."""
    layers = [
        [name, type(layer).__name__, re.sub(r"0x[0-9a-f]+", "", layer.extra_repr())]
        for name, layer in model.named_modules()
    ]
    return digest(
        [layers, [None if nn.parameter.is_lazy(w) else list(w.shape) for w in model.parameters()]]
    )


def _code(code: CodeType) -> list[Any]:
    constants = [_code(c) if isinstance(c, CodeType) else described(c) for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _globals(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals(inner) if isinstance(inner, CodeType) else ()


def _is_users(function: FunctionType) -> bool:
    """From the user's file, or from a notebook or a prompt."""
    file = function.__code__.co_filename
    return is_own(file) or not file.endswith(".py")


def _function(function: FunctionType, above: tuple[int, ...]) -> Any:
    """By its code and the values that it reaches. A list among those may be a growing record."""
    if not (_is_users(function) or function.__closure__):
        return f"{function.__module__}.{function.__qualname__}"
    reached = [function.__globals__.get(name) for name in _globals(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            reached.append(cell.cell_contents)
    reached += [function.__defaults__, tuple((function.__kwdefaults__ or {}).items())]
    fixed = [value for value in reached if isinstance(value, _FIXED) or type(value) is Tensor]
    return digest([_code(function.__code__), described(fixed, above)])


def own_methods(kind: type) -> list[Any]:
    """The functions of a class and of its bases, where the user wrote those."""
    return [
        member
        for base in kind.__mro__
        for member in vars(base).values()
        if isinstance(member, FunctionType) and not re.match("__(?!call__)", member.__name__)
        if _is_users(member)
    ]


def described(value: Any, above: tuple[int, ...] = ()) -> Any:
    """Any setting as JSON that is the same in another process. Code is told by what it does."""
    if isinstance(value, _PLAIN):
        return value if value == value and value not in (-torch.inf, torch.inf) else str(value)
    if id(value) in above:
        return "itself"
    inner = partial(described, above=(*above, id(value)))
    if isinstance(value, tuple | list):
        return [*map(inner, value)]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return hashlib.sha256(raw_bytes(value)).hexdigest()
    if hasattr(value, "tolist"):
        return inner(value.tolist())
    if isinstance(value, FunctionType):
        return _function(value, (*above, id(value)))
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return inner([value.__func__, type(value.__self__).__name__])
    if isinstance(value, nn.Module):
        return [code_digest(value), weights_digest(value)]
    if hasattr(value, "__qualname__") or not hasattr(value, "__dict__"):
        return getattr(value, "__qualname__", re.sub(r"0x[0-9a-f]+", "", repr(value)))
    return [type(value).__name__, inner(own_methods(type(value))), inner(vars(value))]


def code_digest(model: nn.Module) -> str:
    """Of the layers, and of the code and plain attributes of those that the user wrote."""
    own = [
        [
            methods,
            {k: v for k, v in vars(layer).items() if isinstance(v, _FIXED) and "training" not in k},
        ]
        for layer in model.modules()
        if (methods := own_methods(type(layer)))
    ]
    return digest([layers_digest(model), described(own)])
