"""The paper's further models, with their losses. A change here makes them train again."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import defend
from defend.models.architectures import maxout

_PIXELS, _CLASSES = 784, 10


class RBF(nn.Module):
    """log p = (x − μ)ᵀβ(x − μ) for each class, with β diagonal and negative."""

    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(_CLASSES, _PIXELS))
        self.log_widths = nn.Parameter(torch.full((_CLASSES, _PIXELS), -4.0))

    def forward(self, x: Tensor) -> Tensor:
        squares = (x.flatten(1)[:, None] - self.centres).square()
        return -(squares * self.log_widths.exp()).sum(2)


def rbf_error(log_p: Tensor, y: Tensor) -> Tensor:
    """For each example, the cross-entropy of ten independent answers to "is it this class?"."""
    log_not = torch.log(-torch.expm1(log_p.clamp(max=-1e-6)))
    return -torch.where(F.one_hot(y, _CLASSES).bool(), log_p, log_not).sum(1)


def rbf_loss(model: nn.Module, x: Tensor, y: Tensor, threat: defend.Threat) -> Tensor:
    return rbf_error(model(x), y)


def sigmoid_loss(model: nn.Module, x: Tensor, y: Tensor, threat: defend.Threat) -> Tensor:
    """With an independent sigmoid for each class, in place of the softmax."""
    wanted = F.one_hot(y, _CLASSES).to(x.dtype)
    return F.binary_cross_entropy_with_logits(model(x), wanted, reduction="none").sum(1)


def l1_loss(
    model: nn.Module, x: Tensor, y: Tensor, threat: defend.Threat, *, decay: float = 0.0025
) -> Tensor:
    """With L1 weight decay on the first layer."""
    return F.cross_entropy(model(x), y) + decay * next(model.parameters()).abs().sum()


class Ensemble(nn.Module):
    """Maxout networks whose probabilities are averaged."""

    def __init__(self, count: int = 12, units: int = 240) -> None:
        super().__init__()
        shape = (_PIXELS,)
        self.members = nn.ModuleList(maxout(shape, _CLASSES, units=units) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        each = torch.stack([member(x).log_softmax(1) for member in self.members])
        return each.logsumexp(0).log_softmax(1)


def members_loss(model: Ensemble, x: Tensor, y: Tensor, threat: defend.Threat) -> Tensor:
    """The sum of the members' own losses, so that each trains as if it were alone."""
    return torch.stack([F.cross_entropy(member(x), y) for member in model.members]).sum()
