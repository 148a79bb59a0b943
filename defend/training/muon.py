"""Muon (Jordan et al. 2024): momentum, with each weight matrix's update made orthogonal.

Torch's own takes no convolutions and works in bfloat16, which is slow on most CPUs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from defend.backends.products import linear

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def _times(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.T)


@torch.no_grad()
def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton–Schulz iteration, which brings every singular value near to 1."""
    (a, b, c), tall = _COEFFICIENTS, matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / matrix.norm().clamp_min(1e-7)
    # Each step multiplies x by a polynomial in x xᵀ. For a wide x it is cheaper to gather those.
    gram, eye = _times(x, x.T), torch.eye(len(x), dtype=x.dtype, device=x.device)
    wide, gathered = x.shape[1] > 2 * len(x), None
    for left in reversed(range(_ITERATIONS)):
        factor = _times(gram, gram).mul_(c).add_(gram, alpha=b).add_(eye, alpha=a)
        if wide:
            gathered = factor if gathered is None else _times(factor, gathered)
        else:
            x = _times(factor, x)
        if left:
            gram = _times(_times(factor, gram), factor) if wide else _times(x, x.T)
    x = x if gathered is None else _times(gathered, x)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float, momentum: float, decay: float) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": decay})

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in (w for w in group["params"] if w.grad is not None):
            if "velocity" not in (state := self.state[weight]):
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
            matrix = weight.grad.lerp(velocity, group["momentum"]).flatten(1)
            rate = group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            weight.detach().mul_(1 - group["lr"] * group["weight_decay"])
            weight.detach().sub_(orthogonalised(matrix).reshape(weight.shape), alpha=rate)
