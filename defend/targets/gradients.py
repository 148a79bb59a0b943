"""Choosing where a model's input gradient comes from."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from defend.errors import DefendError
from defend.targets.adapter import Adapted
from defend.targets.margins import margin, soft_margin
from defend.targets.straight_through import StraightThrough
from defend.threats.box import Box
from defend.threats.rows import rescaled, uniform

Source = Literal["own", "straight-through", "fitted", "surrogate"]
_TRIAL_IMAGES, _TRIAL_STEPS = 32, 4


def _slope(net: nn.Module, x: Tensor, y: Tensor | None = None) -> Tensor:
    """The input gradient of the margin; zero where the model gives none."""
    leaf = x.detach().requires_grad_()
    with torch.random.fork_rng([]):
        try:
            logits = net(leaf)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError, TypeError:  # such as NumPy, given a tensor that needs a gradient
            return torch.zeros_like(x)
        loss = soft_margin(logits, logits.argmax(1) if y is None else y).sum() + 0 * leaf.sum()
        try:
            return rescaled(torch.autograd.grad(loss, leaf)[0].nan_to_num(0.0, 0.0, 0.0))[0]
        except RuntimeError as error:
            if "checkpoint" not in str(error).lower():
                return torch.zeros_like(x)
            raise DefendError(
                "The model uses re-entrant checkpointing, which gives no gradient for its input "
                "alone. Pass use_reentrant=False to torch.utils.checkpoint."
            ) from error


def _gain(net: nn.Module, x: Tensor, box: Box, slope: Callable[[Tensor, Tensor], Tensor]) -> float:
    """How far a short attack along `slope` raises the model's margin."""
    with torch.no_grad():
        y = (before := net(x)).argmax(1)
    point, size = x, float(x.max() - x.min() or 1) / 4 / _TRIAL_STEPS
    for _ in range(_TRIAL_STEPS):
        point = box.clip(point + size * slope(point, y).sign())
    with torch.no_grad():
        return float((margin(net(point), y) - margin(before, y)).mean())


def needs_straight_through(net: Adapted, probes: Tensor) -> bool:
    """Whether the model has no gradient of its own, but has one when passed straight through."""
    return not _slope(net, probes).any() and bool(_slope(StraightThrough(net), probes).any())


def best_source(net: Adapted, x: Tensor, probes: Tensor, box: Box) -> Source:
    """The model's own gradient, unless a straight-through one does better in a short attack.

    "fitted" means that neither helps, so that a network must be fitted to the model's outputs.
    """
    passed = StraightThrough(net)
    own, through = _slope(net, probes), _slope(passed, probes)
    if own.any() and (torch.allclose(own, through, atol=1e-3) or not through.any()):
        return "own"
    if not through.any():
        return "fitted"
    x = x[:: max(1, len(x) // _TRIAL_IMAGES)][:_TRIAL_IMAGES]
    gain = _gain(net, x, box, lambda point, y: _slope(passed, point, y))
    if own.any():
        plain = _gain(net, x, box, lambda point, y: _slope(net, point, y))
        return "straight-through" if gain > plain + 0.05 * abs(plain) else "own"
    noise = uniform(x)
    return "straight-through" if gain >= _gain(net, x, box, lambda *_: noise) else "fitted"
