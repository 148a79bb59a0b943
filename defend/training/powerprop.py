"""Powerpropagation (Schwarz et al. 2021): Adam on u, where each weight is w = u·|u|.

Small weights then move little, and so stay small. Plain Adam keeps every weight trembling by about
the learning rate, and an interval bound adds all of those up.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Powerprop(torch.optim.AdamW):
    """Biases and other vectors get plain Adam, and no decay."""

    def __init__(self, weights: Sequence[Tensor], lr: float, momentum: float, decay: float) -> None:
        groups: list[dict[str, Any]] = [
            {"params": [w for w in weights if w.dim() > 1], "weight_decay": decay},
            {"params": [w for w in weights if w.dim() <= 1], "weight_decay": 0.0},
        ]
        super().__init__(groups, lr, (momentum, 0.99), fused=True)
        self.register_step_pre_hook(_to_roots)
        self.register_step_post_hook(_from_roots)


def _matrices(optimizer: torch.optim.Optimizer) -> list[tuple[Tensor, Tensor]]:
    return [(w.detach(), w.grad) for w in optimizer.param_groups[0]["params"] if w.grad is not None]


def _to_roots(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for weight, gradient in _matrices(optimizer):
        root = weight.abs().sqrt_()
        # Half of the gradient for u is the same to Adam. The floor lets a weight leave 0.
        gradient.mul_(root.clamp_min(1e-4))
        torch.copysign(root, weight, out=weight)


def _from_roots(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for root, _gradient in _matrices(optimizer):
        root.mul_(root.abs())
