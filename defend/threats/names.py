"""A stored budget in words: a number or list for L∞, or else a size for each norm."""

from collections.abc import Mapping
from typing import Any

SYMBOLS = {"linf": "L∞", "l2": "L2", "l1": "L1"}
UNION = "union"


def _largest(eps: Any) -> float:
    return max(map(_largest, eps)) if isinstance(eps, list | tuple) else float(eps)


def described(spec: Any) -> str:
    """Such as "0.3", "L2 2" or "L∞ 0.3, L2 2"."""
    if isinstance(spec, Mapping):
        return ", ".join(f"{SYMBOLS[name]} {described(eps)}" for name, eps in spec.items())
    return f"{'up to ' * isinstance(spec, list | tuple)}{_largest(spec):.4g}"


def kind_of(spec: Any) -> str:
    """The name of the budget's norm, or "union"."""
    names = list(spec) if isinstance(spec, Mapping) else ["linf"]
    return names[0] if len(names) == 1 else UNION


def size_label(spec: Any) -> str:
    """What the sizes along a curve count."""
    kind = kind_of(spec)
    return "share of each budget" if kind == UNION else f"ε ({SYMBOLS[kind]})"
