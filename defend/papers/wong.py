"""Wong, Rice and Kolter 2020."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import defend


def procedure(
    model: nn.Module, x: Tensor, y: Tensor, threat: defend.Threat, *, step: float = 1.25
) -> Tensor:
    """The paper's Algorithm 3 on plain float32 cross-entropy.

    `RandomFGSM` differs in one way: it keeps the gradient of images so confident that here it
    rounds to nothing.
    """
    eps = threat.size
    start = (x + torch.empty_like(x).uniform_(-eps, eps)).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), y), start)
    return F.cross_entropy(
        model(threat.project(start.detach() + step * eps * gradient.sign(), x)), y
    )


def collapsed(s: defend.Subject, *, below: float = 0.1) -> float:
    """1 for a model that overfitted catastrophically, and else 0."""
    return float(s.robust_accuracy < below)
