"""A stand-in for a tensor that holds a lower and an upper bound on each of its values.

A model's own `forward` is run on it. So the graph that is bounded is the one that really runs,
with its hooks, functional calls and Python control flow, and an operation that has no rule stops
it by name.
"""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

from torch import Tensor

from defend.errors import DefendError

RULES: dict[str, Callable[..., Any]] = {}  # by the name of the torch function or method
_FACTS = ("shape", "ndim", "dtype", "device", "dim", "size", "numel", "is_floating_point")


class NoRule(DefendError):
    """The model does something that intervals cannot follow."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"{operation} has no interval rule")


class Interval:
    """It keeps the form in which it was made, so that linear steps in a row convert nothing."""

    def __init__(self, low: Tensor, high: Tensor, *, view_of: Interval | None = None) -> None:
        self._pair, self._centred = (low, high), False
        # Views share a count of writes, so that a write to one is not missed by the others.
        self._writes: list[int] = [0] if view_of is None else view_of._writes
        self._seen = self._writes[0]
        self.affine: tuple[Interval, Tensor, Tensor | None] | None = None  # if a layer's output

    @classmethod
    def around(cls, centre: Tensor, radius: Tensor) -> Interval:
        made = cls(centre, radius)
        made._centred = True
        return made

    def _held(self) -> tuple[Tensor, Tensor]:
        if self._seen != self._writes[0]:
            raise NoRule("Changing a tensor in place through a view of it")
        return self._pair

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        a, b = self._held()
        return (a - b, a + b) if self._centred else (a, b)

    @property
    def middle(self) -> tuple[Tensor, Tensor]:
        """The centre and the radius."""
        a, b = self._held()
        if self._centred:
            return a, b
        radius = (b - a).mul_(0.5)
        return a + radius, radius

    def become(self, other: Interval) -> Interval:
        """What an operation that works in place does."""
        self._pair, self._centred, self.affine = other._held(), other._centred, other.affine
        self._writes[0] = self._seen = self._writes[0] + 1
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        return _apply(name.split(".")[0], *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name in _FACTS:
            return getattr(self._pair[0], name)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name.rstrip("_") not in RULES:
            raise NoRule(name)
        return lambda *args, **kwargs: _apply(name, self, *args, **kwargs)

    def __len__(self) -> int:
        return len(self._pair[0])

    def _operator(self, name: str, *args: Any) -> Any:
        return _apply(name, self, *args)


def _apply(name: str, /, *args: Any, **kwargs: Any) -> Any:
    name = _OPERATORS.get(name, name)
    in_place = kwargs.pop("inplace", False) or (name.endswith("_") and not name.endswith("__"))
    if name in _FACTS or name == "sym_size":
        return getattr(args[0]._pair[0], name.removeprefix("sym_"))(*args[1:], **kwargs)
    if (rule := RULES.get(name.rstrip("_"))) is None or kwargs.get("out") is not None:
        raise NoRule(name.strip("_"))
    if "input" in kwargs:
        args = (kwargs.pop("input"), *args)
    out = rule(*args, **kwargs)
    if not in_place or out is args[0]:
        return out
    if not isinstance(args[0], Interval):
        raise NoRule(f"{name} into a constant tensor")
    return args[0].become(out)


_OPERATORS = {
    **{f"__{name}__": name for name in ("add", "sub", "rsub", "mul", "neg", "abs", "matmul")},
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul")},
    "__radd__": "add",
    "__rmul__": "mul",
    "__truediv__": "div",
    "__itruediv__": "div_",
    "__getitem__": "getitem",
    "__setitem__": "Assigning to part of a tensor",
    "__bool__": "A branch on the input's values",
    "__array__": "Leaving torch for NumPy",
    **{f"__{name}__": "A comparison" for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{f"__{name}__": name for name in ("pow", "rpow", "rtruediv", "floordiv", "mod", "float")},
}
_OPERATORS["__float__"] = "Reading a value"
for _special in _OPERATORS:
    setattr(Interval, _special, partialmethod(Interval._operator, _special))
