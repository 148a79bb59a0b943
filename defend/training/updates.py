"""From a loss to new weights: the optimisers, their rates, and the limits on the weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from defend.errors import require
from defend.plugins import given_or_named, users_code
from defend.training.history import Epoch
from defend.training.muon import Muon
from defend.training.powerprop import Powerprop
from defend.training.settings import OPTIMIZERS, Settings

_EVERY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


def _built_in(plan: Settings, weights: list[Tensor]) -> list[Optimizer]:
    common: dict[str, Any] = {"lr": plan.learning_rate, "weight_decay": plan.weight_decay}
    if plan.optimizer == "sgd":
        return [torch.optim.SGD(weights, momentum=plan.momentum, fused=True, **common)]
    if plan.optimizer == "powerprop":
        return [Powerprop(weights, plan.learning_rate, plan.momentum, plan.weight_decay)]
    # Muon takes the matrices between the first layer and the last.
    hidden = [w for w in weights if w.dim() > 1][1:-1] if plan.optimizer == "muon" else []
    rest = [weight for weight in weights if all(weight is not other for other in hidden)]
    adam = torch.optim.AdamW(rest, betas=(plan.momentum, 0.999), fused=True, **common)
    return (
        [adam, Muon(hidden, plan.muon_rate, plan.momentum, plan.weight_decay)] if hidden else [adam]
    )


def _own(plan: Settings, weights: list[Tensor]) -> tuple[Optimizer, bool]:
    """The user's optimiser, and whether we set its rate: we do if only its class is given."""
    given = given_or_named(plan.optimizer, "optimizer")
    is_class = isinstance(given, type)
    if not isinstance(given, Optimizer):
        decay = {"weight_decay": plan.weight_decay} if plan.weight_decay else {}
        with users_code("Making the optimizer"):
            given = given(weights, lr=plan.learning_rate, **decay) if is_class else given(weights)
    require(isinstance(given, Optimizer), f"optimizer must give a torch optimiser, not {given!r}.")
    held = {id(weight) for group in given.param_groups for weight in group["params"]}
    require(not held.isdisjoint(map(id, weights)), "The optimizer holds another model's weights.")
    return given, is_class


class Updater:
    def __init__(self, model: nn.Module, plan: Settings) -> None:
        self.model, self.plan, self.scheduler = model, plan, None
        self.weights: list[Tensor] = [w for w in model.parameters() if w.requires_grad]
        require(self.weights, "The model has no weights that require a gradient.")
        if plan.optimizer in OPTIMIZERS:
            self.optimizers, scheduled = _built_in(plan, self.weights), True
        else:
            optimizer, scheduled = _own(plan, self.weights)
            self.optimizers = [optimizer]
        if plan.scheduler is not None:
            require(len(self.optimizers) == 1, "muon follows schedule, and takes no scheduler.")
            given = given_or_named(plan.scheduler, "scheduler")
            with users_code("Making the scheduler"):
                self.scheduler = given(self.optimizers[0]) if callable(given) else given
            require(
                getattr(self.scheduler, "optimizer", None) is self.optimizers[0],
                "The scheduler belongs to another optimiser. Pass that one as optimizer=.",
            )
        usual = "step" if isinstance(self.scheduler, _EVERY_STEP) else "epoch"
        self._every = self.scheduler and (plan.scheduler_every or usual)
        self._peaks = [g["lr"] for g in self._groups] if scheduled and not self.scheduler else []
        self.rate = 0.0  # of the last step

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, loss_of: Callable[[], Tensor], progress: float) -> Tensor:
        """One update, as the schedule says at `progress`. Returns the loss before it."""
        plan, share, first = self.plan, self.plan.share_at(progress), self.optimizers[0]
        for group, peak in zip(self._groups, self._peaks, strict=False):
            group["lr"] = peak * share
            if plan.final_momentum is not None:
                group["momentum"] = plan.momentum + progress * (plan.final_momentum - plan.momentum)
        self.rate = float(first.param_groups[0]["lr"])

        def backward() -> Tensor:
            first.zero_grad()
            (loss := loss_of()).backward()
            if plan.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(self.weights, plan.max_grad_norm)
            return loss.detach()

        if isinstance(first, torch.optim.LBFGS):
            loss: Tensor = first.step(backward)
        else:
            loss = backward()
            for optimizer in self.optimizers:
                optimizer.step()
        for weight in self.weights:
            weight.grad = None
        for weight in (w.detach() for w in self.weights if w.dim() > 1):
            if plan.l1_decay:
                weight.copy_(F.softshrink(weight, self.rate * plan.l1_decay))
            if plan.max_weight_norm is not None:
                weight.renorm_(2, 0, plan.max_weight_norm)
        if self.scheduler and self._every == "step":
            self.scheduler.step()
        return loss

    def end_epoch(self, epoch: Epoch) -> None:
        """A plateau is one of the validation figure if it is to rise, and else of the loss."""
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            rising = getattr(epoch, self.plan.select or "robust_accuracy")
            require(
                self.scheduler.mode == "min" or rising is not None, "mode='max' needs validation."
            )
            self.scheduler.step(epoch.loss if self.scheduler.mode == "min" else rising)
        elif self.scheduler and self._every == "epoch":
            self.scheduler.step()

    @property
    def parts(self) -> list[Any]:
        """All that has a `state_dict` to resume from."""
        return [*self.optimizers, *filter(None, [self.scheduler])]
