"""The three small problems behind every exact step inside a box. Tensors are (N, D)."""

import torch
from torch import Tensor

from defend.backends.backend import Backend

_MOST_STEPS = 30
_BLIND_STEPS = 14  # on an accelerator, which cannot stop early; they suffice but for rare rows
_USUALLY_FILLED = 64


def _total(v: Tensor) -> Tensor:
    return v.sum(1, keepdim=True)


def _most_steps(v: Tensor) -> int:
    return _MOST_STEPS if Backend(v.device).reads_freely else _BLIND_STEPS


def _tolerance(v: Tensor) -> float:
    return 8 * torch.finfo(v.dtype).eps


def grown(
    speed: Tensor,
    limit: Tensor,
    need: Tensor,
    worth: Tensor | None = None,
    steps: int | None = None,
) -> Tensor:
    """min(t · speed, limit) for the least t at which its sum, weighted by `worth`, is `need`.

    The sum is concave and piecewise linear in t, so Newton's method reaches t from below, and
    exactly. Where `need` is out of reach, every entry that can move ends at its limit.
    """
    steps = steps or _most_steps(need)
    rate = speed if worth is None else speed * worth
    t, reached, free = torch.zeros_like(need), torch.zeros_like(need), limit.sign()
    for step in range(1, steps + 1):
        t += (need - reached).clamp_min_(0) / _total(rate * free).clamp_min_(1e-18)
        found = torch.minimum(speed * t, limit)
        if step == steps:
            break
        reached, free = _total(found if worth is None else worth * found), (limit - found).sign_()
        stuck = t > 1e17 * need
        if Backend(t.device).surely((reached >= need * (1 - _tolerance(t))) | stuck):
            break
    return found


def shrunk(size: Tensor, limit: Tensor, total: Tensor) -> Tensor:
    """clamp(size − θ, 0, limit) for the least θ ≥ 0 at which its sum is at most `total`.

    The sum is piecewise linear in θ, so Newton's method ends exactly. A step that leaves the
    interval which is known to hold θ is replaced by that interval's middle.
    """
    low, high = torch.zeros_like(total), size.amax(1, keepdim=True)
    theta = low
    for _ in range(_most_steps(total)):
        found = torch.minimum((size - theta).clamp_min_(0), limit)
        excess = _total(found) - total
        slope = _total(torch.minimum(found, limit - found).sign_())
        solved = excess.abs() <= _tolerance(size) * (total + slope * theta)
        solved |= (theta == 0) & (excess < 0)
        if Backend(size.device).surely(solved):
            break
        low, high = theta.where(excess > 0, low), high.where(excess > 0, theta)
        newton = theta + excess / slope
        theta = theta.where(
            solved, newton.where((low < newton) & (newton < high), (low + high) / 2)
        )
    return found.mul_((total / (total + excess).clamp_min_(1e-30)).clamp_(max=1))


def filled(priority: Tensor, limit: Tensor, need: Tensor, worth: Tensor | None = None) -> Tensor:
    """Entries go to their `limit` in order of `priority`, until their weighted sum is `need`."""
    # A few entries nearly always suffice, and finding those is quicker than sorting all.
    for count in sorted({min(_USUALLY_FILLED, limit.shape[1]), limit.shape[1]}):
        order = (priority * limit.sign()).topk(count).indices
        gain = torch.minimum(limit if worth is None else limit * worth, need).gather(1, order)
        total = gain.cumsum(1)
        if Backend(need.device).surely(total[:, -1:] >= need):
            break
    part = torch.minimum(gain, (need - total + gain).relu_())
    taken = torch.zeros_like(limit).scatter_(1, order, part)
    return taken if worth is None else taken / worth.clamp_min(1e-30)
