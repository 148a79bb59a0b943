"""How long and how fast to train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from defend.backends.precision import Precision
from defend.errors import require, unknown
from defend.plugins import is_plugin

Metric = Literal["clean_accuracy", "fgsm_accuracy", "robust_accuracy"]
OPTIMIZERS = ("adam", "sgd", "muon")
PLUGINS = ("optimizer", "scheduler", "augment")  # the settings that can name the user's code


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `defend.fit`, and a recipe's `[train]` table. See docs/training.md."""

    epochs: int = 5
    batch_size: int = 128
    optimizer: Any = "adam"  # or a torch optimiser, its class, or a function of the weights
    learning_rate: float = 2e-3
    muon_rate: float = 0.02
    # (share of training done, share of the learning rate), joined by straight lines
    schedule: Sequence[tuple[float, float]] = ((0.0, 0.05), (0.2, 1.0), (1.0, 0.0))
    scheduler: Any = None  # a torch scheduler, or a function of the optimiser that makes one
    scheduler_every: Literal["step", "epoch"] | None = None
    momentum: float = 0.9
    final_momentum: float | None = None
    weight_decay: float = 0.0
    average: float | None = None
    ramp: float | None = None
    overshoot: float = 1.0
    shift: int = 0
    affine: float = 0.0
    augment: Any = None  # a function of a batch of inputs, or of inputs and labels
    augment_until: float = 1.0
    max_grad_norm: float | None = None
    max_weight_norm: float | None = None
    l1_decay: float = 0.0
    select: Metric | None = None
    patience: int | None = None
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", *["patience"] * (self.patience is not None)):
            value = getattr(self, name)
            require(
                isinstance(value, int) and value >= 1, f"{name} must be 1 or more, not {value}."
            )
        if isinstance(self.optimizer, str) and not is_plugin(self.optimizer):
            vars(self)["optimizer"] = self.optimizer.lower()
            if self.optimizer not in OPTIMIZERS:
                raise unknown("optimizer", self.optimizer, OPTIMIZERS)
        for name in ("scheduler", "augment"):
            value = getattr(self, name)
            named = not isinstance(value, str) or is_plugin(value)
            require(named, f"{name} must name a function, as in file.py:name; not {value!r}.")
        if self.patience and not self.select:
            vars(self)["select"] = "robust_accuracy"
        if self.select is not None and self.select not in get_args(Metric):
            raise unknown("metric to select on", self.select, get_args(Metric))
        if self.precision not in get_args(Precision):
            raise unknown("precision", self.precision, get_args(Precision))
        for name in ("learning_rate", "muon_rate", "weight_decay", "l1_decay"):
            require(0 <= getattr(self, name) < math.inf, f"{name} must be finite and at least 0.")
        for name in ("max_grad_norm", "max_weight_norm"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be positive.")
        for name in ("momentum", "average", "affine"):
            require(0 <= (getattr(self, name) or 0) < 1, f"{name} must be at least 0 and below 1.")
        for name in ("ramp", "augment_until"):
            require(0 <= (getattr(self, name) or 0) <= 1, f"{name} must be between 0 and 1.")
        require(
            self.final_momentum is None
            or (self.optimizer == "sgd" and self.momentum > 0 and 0 < self.final_momentum < 1),
            "final_momentum needs the sgd optimizer, and both momenta between 0 and 1.",
        )
        require(
            self.scheduler_every in (None, "step", "epoch"), "scheduler_every is step or epoch."
        )
        require(self.shift in range(65), "shift must be a whole number of pixels, from 0 to 64.")
        require(1 <= self.overshoot <= 2, "overshoot must be between 1 and 2.")
        times = [time for time, rate in self.schedule if 0 <= time <= 1 and 0 <= rate < math.inf]
        require(
            times and len(times) == len(self.schedule) and times == sorted(times),
            "schedule must list [progress, rate] pairs, with progress rising from 0 to 1.",
        )

    def share_at(self, progress: float) -> float:
        """The share of the peak rate that the schedule gives."""
        times, rates = zip(*self.schedule, strict=True)
        return float(np.interp(progress, times, rates))
