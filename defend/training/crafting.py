"""Perturbations made during training, from the current weights and the global generator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.backends.backend import Backend
from defend.backends.modules import mode
from defend.errors import DefendError, require
from defend.models.layers import Contrast, Threshold
from defend.targets.margins import soft_margin
from defend.targets.outputs import classify
from defend.threats.budgets import Budget, as_threat
from defend.threats.threat import Ball, Threat
from defend.threats.union import best_of

Loss = Callable[[Tensor], Tensor]  # of the logits: one number, or one for each example
_FIRST_STEP, _LAST_STEP = 1.25, 0.13  # of the budget; of the first step
_QUADRATURE = 8


def unfading_loss(logits: Tensor, y: Tensor) -> Tensor:
    """For each example, a loss with cross-entropy's gradient, even where float32 would lose it.

    That gradient is sigmoid(m)·∇m for the soft margin m. A floor under the first factor is far
    too small to move the weights, and keeps the sign of the input gradient on confident images.
    """
    if y.dim() == 2:
        return F.cross_entropy(logits, y.to(logits.dtype), reduction="none")
    m = soft_margin(logits, y)
    return m.detach().sigmoid().clamp_min(1e-12) * (m - m.detach()) + m.detach()


def _passed_through(_: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
    return out.detach() + (inputs[0] - inputs[0].detach())


@contextmanager
def crafting(model: Any, *, dropout: bool = True, batch_statistics: bool = True) -> Iterator[None]:
    """Passes that only craft an attack leave batch norm's running statistics alone.

    They go straight through a `Threshold` or a `Contrast`. Its slope would draw a short L2 or L1
    attack to the grey pixels alone, and the model would learn to hide behind it.
    """
    model = model if isinstance(model, nn.Module) else nn.Identity()
    norms = [m for m in model.modules() if hasattr(m, "track_running_stats") and m.training]
    tracking = [norm.track_running_stats for norm in norms]
    thresholds = [m for m in model.modules() if isinstance(m, Threshold | Contrast)]
    hooks = [layer.register_forward_hook(_passed_through) for layer in thresholds]
    with mode(model, training=None if dropout else False), torch.enable_grad():
        try:
            for norm in norms:
                vars(norm)["training"] = batch_statistics
                vars(norm)["track_running_stats"] &= not batch_statistics
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for norm, tracked in zip(norms, tracking, strict=True):
                vars(norm)["track_running_stats"] = tracked


def has_stand_in(model: Any) -> bool:
    """Whether `fit` found that this model gives no input gradient of its own."""
    return "stand_in" in getattr(model, "__dict__", ())


def _checked(gradient: Tensor | None) -> Tensor:
    if gradient is None:
        raise DefendError(
            "The model gives no gradient for its input, so no attack can be made on it during "
            "training. Write its first steps with differentiable torch operations."
        )
    return gradient


def input_gradient(model: Any, point: Tensor, loss: Loss) -> Tensor:
    point = point.detach().requires_grad_()
    total = loss(classify(model.stand_in if has_stand_in(model) else model, point)).sum()
    return _checked(torch.autograd.grad(total.requires_grad_(), point, allow_unused=True)[0])


def _by_example(loss: Loss, logits: Tensor, reference: Tensor) -> Tensor:
    """Each example's loss. A sum is split up by integrating its gradient from `reference`."""
    if (values := loss(logits)).dim():
        return values.detach()
    slope = torch.zeros_like(logits)
    for i in range(_QUADRATURE):
        between = torch.lerp(reference, logits, (i + 0.5) / _QUADRATURE).requires_grad_()
        slope += torch.autograd.grad(loss(between), between)[0]
    return (slope * (logits - reference)).sum(1)


def worst_of(model: Any, points: Sequence[Tensor], loss: Loss) -> Tensor:
    """For each example, the point of highest loss. Call it while `crafting`."""
    seen: list[Tensor] = []

    def harm(point: Tensor) -> Tensor:
        with torch.no_grad():
            seen.append(classify(model, point))
        return _by_example(loss, seen[-1], seen[0])

    return best_of(points, harm)


def step_sizes(threat: Threat, ball: Ball, steps: int, step_size: float | None) -> list[float]:
    """Equal steps of `step_size`; or else a first step past the ball's edge, and shorter ones."""
    if step_size is not None:
        return [step_size * threat.unit(ball)] * steps
    return [_FIRST_STEP * ball.size * _LAST_STEP ** (i / steps) for i in range(steps)]


def maximise(
    model: Any,
    x: Tensor,
    loss: Loss,
    threat: Budget,
    *,
    steps: int = 4,
    step_size: float | None = None,
    start: Tensor | None = None,
    eval_mode: bool = False,
) -> Tensor:
    """For each of `x`, a point under `threat` at which `loss(logits)` is as high as can be found.

    This is the inner attack of adversarial training. Unlike `pgd`, it takes every step, also
    after the model is fooled. It starts from a random point, unless given a `start`. It leaves
    the weights' gradients and batch norm's running statistics alone. With `eval_mode`, dropout is
    off and batch norm uses those statistics. Under a union, each example gets its worst member.
    """
    require(steps >= 1, f"steps must be at least 1, not {steps}.")
    threat, x = as_threat(threat).fitted(x), x.detach()

    def climbed(ball: Ball) -> Tensor:
        point = ball.sample(x) if start is None else ball.project(start.detach(), x)
        # With so few steps, each must go as far along the gradient as its length allows.
        for size in step_sizes(threat, ball, steps, step_size):
            ahead = ball.resized(size).furthest(input_gradient(model, point, loss), point)
            point = ball.project(ahead, x)
        return point

    with crafting(model, dropout=not eval_mode, batch_statistics=not eval_mode):
        return worst_of(model, [*map(climbed, threat.members)], loss)


class _Precomputed(torch.autograd.Function):
    """A loss whose gradients with respect to the weights are already known."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        unscaled = Backend(upstream.device).surely(upstream == 1)
        scaled = (g if unscaled or g is None else g * upstream for g in ctx.saved_tensors)
        return None, None, *scaled


def loss_and_input_gradient(
    model: nn.Module, x: Tensor, y: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    """α·J(x, y) and its input gradient, from one backward pass that `backward()` reuses."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        logits = classify(model, x)
        loss = unfading_loss(logits, y).sum() * (alpha / len(x))
        wrt_x, *wrt_weights = torch.autograd.grad(loss, [x, *weights], allow_unused=True)
    value = alpha * F.cross_entropy(logits.detach(), y)
    return _Precomputed.apply(value, wrt_weights, *weights), _checked(wrt_x)
