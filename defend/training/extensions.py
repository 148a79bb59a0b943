"""Objectives made of the same public pieces that a user has: `Objective` and `maximise`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from defend.errors import DefendError, require
from defend.plugins import users_code
from defend.targets.margins import logit_of, rivals
from defend.targets.outputs import classify
from defend.threats.budgets import Budget
from defend.training import objectives
from defend.training.objectives import MultiStep, Objective, divergence


@dataclass(frozen=True)
class FromFunction(Objective):
    """A user's `function(model, x, y, threat, **options)`, which returns the loss."""

    eps: Budget = None
    function: Callable[..., Tensor] = field(kw_only=True)
    options: dict[str, Any] = field(default_factory=dict, kw_only=True)
    default_ramp = MultiStep.default_ramp

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            inspect.signature(self.function).bind_partial(*range(4))
        except TypeError as error:
            raise DefendError(
                "An objective takes four arguments: model, x, y and threat."
            ) from error

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        name = f"The objective {getattr(self.function, '__name__', '')}".strip()
        with users_code(name):
            loss = self.function(model, x, y, self.threat(eps).fitted(x), **self.options)
        require(
            isinstance(loss, Tensor) and loss.requires_grad and loss.numel() in (1, len(x)),
            f"{name} must return a loss: a tensor that depends on the model's weights.",
        )
        return loss.mean()


@dataclass(frozen=True)
class MART(MultiStep):
    """PGD training that weighs the misclassified examples more (Wang et al. 2020).

    For PGD's x′, the loss is BCE(p(x′), y) + β·KL(p(x) ‖ p(x′))·(1 − p_y(x)), where
    BCE(p, y) = −log p_y − log(1 − the largest other p_k).
    """

    beta: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.beta >= 0, f"beta must be at least 0, not {self.beta}.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        y = y if y.dim() == 1 else y.argmax(1)
        attacked, clean = classify(model, self.worst_case(model, x, y, eps)), classify(model, x)
        log_p = attacked.log_softmax(1)
        all_but_rival = rivals(log_p, rivals(log_p, y).argmax(1)).logsumexp(1)
        doubt = 1 - logit_of(clean.softmax(1), y)
        boosted = -logit_of(log_p, y) - all_but_rival
        return (boosted + self.beta * divergence(attacked, clean) * doubt).mean()


@dataclass(frozen=True)
class AWP(MultiStep):
    """PGD training that also moves the weights w for the worse (Wu, Xia and Wang 2020).

    For PGD's x′, the loss is max J(w + v; x′, y) over ‖v‖ ≤ γ·‖w‖ in each layer.
    As in the paper, one step finds v, and the gradient at w + v updates w.
    """

    gamma: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.gamma >= 0, f"gamma must be at least 0, not {self.gamma}.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        attacked = self.worst_case(model, x, y, eps)

        def loss_with(tensors: dict[str, Tensor]) -> Tensor:
            logits = classify(lambda x: functional_call(model, tensors, (x,)), attacked)
            return F.cross_entropy(logits, y)

        weights = {n: w for n, w in model.named_parameters() if w.dim() > 1 and w.requires_grad}
        scratch = {name: buffer.clone() for name, buffer in model.named_buffers()}
        slopes = torch.autograd.grad(
            loss_with(scratch), [*weights.values()], materialize_grads=True
        )
        return loss_with(
            {
                name: w + self.gamma * w.detach().norm() * slope / slope.norm().clamp_min(1e-20)
                for (name, w), slope in zip(weights.items(), slopes, strict=True)
            }
        )


OBJECTIVES: dict[str, type[Objective]] = {
    "plain": objectives.Plain,
    "noise": objectives.Noise,
    "goodfellow": objectives.Goodfellow,
    "random-fgsm": objectives.RandomFGSM,
    "pgd": objectives.PGD,
    "trades": objectives.TRADES,
    "ibp": objectives.IBP,
    "mart": MART,
    "awp": AWP,
}
