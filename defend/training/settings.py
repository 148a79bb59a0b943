"""How long and how fast to train."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from defend.errors import require, unknown

Metric = Literal["clean_accuracy", "fgsm_accuracy", "robust_accuracy"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `defend.fit`, and a recipe's `[train]` table. See docs/training.md."""

    epochs: int = 5
    batch_size: int = 128
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: float = 2e-3
    # (share of training done, share of the learning rate), joined by straight lines
    schedule: tuple[tuple[float, float], ...] = ((0.0, 0.05), (0.2, 1.0), (1.0, 0.0))
    momentum: float = 0.9
    final_momentum: float | None = None
    weight_decay: float = 0.0
    ramp: float | None = None
    overshoot: float = 1.0
    shift: int = 0
    max_grad_norm: float | None = None
    max_weight_norm: float | None = None
    l1_decay: float = 0.0
    select: Metric | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            value = getattr(self, name)
            require(
                isinstance(value, int) and value >= 1, f"{name} must be 1 or more, not {value}."
            )
        if self.optimizer not in ("adam", "sgd"):
            raise unknown("optimizer", self.optimizer, ("adam", "sgd"))
        if self.select is not None and self.select not in get_args(Metric):
            raise unknown("metric to select on", self.select, get_args(Metric))
        for name in ("learning_rate", "weight_decay", "l1_decay"):
            require(0 <= getattr(self, name) < math.inf, f"{name} must be finite and at least 0.")
        for name in ("max_grad_norm", "max_weight_norm"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be positive.")
        require(0 <= self.momentum < 1, "momentum must be at least 0 and below 1.")
        require(
            self.final_momentum is None
            or (self.optimizer == "sgd" and self.momentum > 0 and 0 < self.final_momentum < 1),
            "final_momentum needs the sgd optimizer, and both momenta between 0 and 1.",
        )
        require(self.ramp is None or 0 <= self.ramp <= 1, "ramp must be between 0 and 1.")
        require(self.shift in range(65), "shift must be a whole number of pixels, from 0 to 64.")
        require(1 <= self.overshoot <= 2, "overshoot must be between 1 and 2.")
        times = [time for time, rate in self.schedule if 0 <= time <= 1 and 0 <= rate < math.inf]
        require(
            times and len(times) == len(self.schedule) and times == sorted(times),
            "schedule must list [progress, rate] pairs, with progress rising from 0 to 1.",
        )

    def rate_at(self, progress: float) -> float:
        times, rates = zip(*self.schedule, strict=True)
        return self.learning_rate * float(np.interp(progress, times, rates))

    def optimizer_for(self, model: nn.Module) -> torch.optim.Optimizer:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        require(weights, "The model has no weights that require a gradient.")
        common: dict[str, Any] = {"weight_decay": self.weight_decay, "fused": True}
        if self.optimizer == "sgd":
            return torch.optim.SGD(weights, momentum=self.momentum, **common)
        return torch.optim.AdamW(weights, betas=(self.momentum, 0.999), **common)

    def step(self, optimizer: torch.optim.Optimizer, progress: float) -> None:
        """Apply the gradients as the schedule says at `progress`, and clear them."""
        (group,) = optimizer.param_groups
        group["lr"] = rate = self.rate_at(progress)
        if self.final_momentum is not None:
            group["momentum"] = self.momentum + progress * (self.final_momentum - self.momentum)
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(group["params"], self.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        for weight in (w.detach() for w in group["params"] if w.dim() > 1):
            if self.l1_decay:
                weight.copy_(F.softshrink(weight, rate * self.l1_decay))
            if self.max_weight_norm is not None:
                weight.renorm_(2, 0, self.max_weight_norm)
