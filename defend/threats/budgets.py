"""From what a user writes for `eps` to a threat, and the default budgets."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from defend.errors import DefendError, look_up, require
from defend.threats.box import UNIT, Bounds, Box
from defend.threats.norms import L1, L2, Linf
from defend.threats.rows import extent, plain
from defend.threats.threat import Ball, Threat
from defend.threats.union import Union

# A number, or one for each feature, means L∞. A mapping such as {"l2": 2.0} names the norms.
Budget = Any
NORMS: dict[str, type[Ball]] = {norm.name: norm for norm in (Linf, L2, L1)}
USUAL_SHARE = 0.3  # of the inputs' range
_SWEEP_STEPS = 6


def norm_named(norm: float | str) -> type[Ball]:
    """From 1, 2, math.inf or "inf"."""
    known: dict[float | str, type[Ball]] = {
        1: L1,
        2: L2,
        math.inf: Linf,
        "1": L1,
        "2": L2,
        "inf": Linf,
    }
    require(norm in known, f"norm must be 1, 2 or inf, not {norm!r}.")
    return known[norm]


def as_threat(eps: Budget, norm: float | str | None = None) -> Threat:
    """A number is a budget in `norm`, by default L∞."""
    if isinstance(eps, Mapping):
        balls = [look_up("norm", str(name).lower(), NORMS)(size) for name, size in eps.items()]
        eps = balls[0] if len(balls) == 1 else Union(*balls)
    if not isinstance(eps, Threat):
        return norm_named(math.inf if norm is None else norm)(eps)
    require(
        norm is None or type(eps) is norm_named(norm),
        f"eps is {eps!r}, which is not in the norm {norm}. Leave out norm.",
    )
    return eps


def usual_budget(bounds: Bounds, share: float = USUAL_SHARE) -> Any:
    """An L∞ budget of this share of the inputs' range."""
    width = Box.of(bounds).width
    if extent(width)[1] == math.inf:
        raise DefendError("The inputs have no upper and lower bound, so no default fits. Set eps.")
    return plain(share * width)


def threat_of(eps: Budget, bounds: Bounds = UNIT, norm: float | str | None = None) -> Threat:
    """The threat that `eps` stands for, checked against `bounds` and inside them."""
    threat = as_threat(eps, norm).within(bounds)
    check_reach(threat)
    return threat


def check_reach(threat: Threat) -> None:
    for ball in threat.members:
        require(
            not ball.is_box or ball.size <= extent(threat.box.width)[1],
            f"eps = {ball.size:g} is wider than the inputs' range {list(threat.box.spec or ())}. "
            f"If it counts 8-bit levels, write {ball.size:g}/255.",
        )


def sweep_sizes(threat: Threat, given: Iterable[float] | None) -> list[float]:
    """The `given` sizes; or else 0 and six round steps, each near a fifth of the budget."""
    if given is not None:
        sizes = [Linf(size).size for size in given]
        require(sizes, "epsilons is empty.")
        check_reach(threat.resized(max(sizes)))
        return sizes
    width = extent(threat.box.width)[1]
    fifth = (threat.size or USUAL_SHARE * (width if width < math.inf else 1)) / 5
    decade = 10.0 ** math.floor(math.log10(fifth))
    step = min((m * decade for m in (1, 2, 5, 10)), key=lambda s: abs(math.log(s / fifth)))
    sizes = [float(f"{step * i:.6g}") for i in range(_SWEEP_STEPS + 1)]
    units = [threat.unit(ball) for ball in threat.members if ball.is_box]
    return [size for size in sizes if all(size * unit <= width for unit in units)]


def widest(budgets: Iterable[Budget]) -> Threat:
    """The largest of these budgets in each norm. Several norms give their union."""
    balls = sorted(
        (ball for eps in budgets for ball in as_threat(eps).members), key=lambda b: b.size
    )
    largest = {ball.name: ball.eps for ball in balls}
    return as_threat({name: largest[name] for name in NORMS if name in largest})
