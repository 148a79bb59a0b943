"""Perturbations made during training, from the current weights and the global generator."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from defend.attacks.margins import classify, soft_margin
from defend.backends.device import mode

Loss = Callable[[Tensor], Tensor]


def unfading_loss(logits: Tensor, y: Tensor) -> Tensor:
    """A scalar with the gradient of summed cross-entropy, even where float32 would lose it.

    That gradient is sigmoid(m)·∇m for the soft margin m. A floor under the first factor is far
    too small to move the weights, and keeps the sign of the input gradient on confident images.
    """
    m = soft_margin(logits, y)
    return (m.detach().sigmoid().clamp_min(1e-12) * m).sum()


@contextmanager
def crafting(model: nn.Module, *, dropout: bool) -> Iterator[None]:
    """Passes that only craft an attack use the batch's statistics but do not record them."""
    norms = [m for m in model.modules() if isinstance(m, _NormBase) and m.training]
    tracking = [norm.track_running_stats for norm in norms]
    with mode(model, training=None if dropout else False), torch.enable_grad():
        try:
            for norm in norms:
                norm.training, norm.track_running_stats = True, False
            yield
        finally:
            for norm, tracked in zip(norms, tracking, strict=True):
                norm.track_running_stats = tracked


def ascend(
    model: nn.Module,
    start: Tensor,
    loss: Loss,
    steps: Iterable[float],
    within: tuple[Tensor, Tensor] | None,
    *,
    dropout: bool = True,
) -> Tensor:
    """Climb `loss` from `start` by a signed gradient step of each size, staying inside a box."""
    point = start
    with crafting(model, dropout=dropout):
        for size in steps:
            point = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(loss(classify(model, point)), point)
            point = point.detach().add(gradient.sign(), alpha=size)
            if within is not None:
                point = point.clamp_(*within)
    return point


class _Precomputed(torch.autograd.Function):
    """A loss whose gradients with respect to the weights are already known."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        unscaled = upstream.is_cpu and upstream == 1  # elsewhere, asking would stall the device
        return (
            None,
            None,
            *(g if unscaled or g is None else g * upstream for g in ctx.saved_tensors),
        )


def loss_and_input_gradient(
    model: nn.Module, x: Tensor, y: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    """α·J(x, y) and its input gradient, from one backward pass that `backward()` reuses."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        logits = classify(model, x)
        loss = unfading_loss(logits, y) * (alpha / len(x))
        wrt_x, *wrt_weights = torch.autograd.grad(loss, [x, *weights], allow_unused=True)
    value = alpha * F.cross_entropy(logits.detach(), y)
    return _Precomputed.apply(value, wrt_weights, *weights), wrt_x
