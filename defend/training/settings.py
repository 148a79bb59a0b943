"""How long and how fast to train."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from defend.backends.precision import Precision
from defend.errors import require, unknown
from defend.plugins import is_plugin

Metric = Literal["clean_accuracy", "fgsm_accuracy", "robust_accuracy"]
OPTIMIZERS = ("adam", "sgd", "muon", "powerprop")
PLUGINS = ("optimizer", "scheduler", "augment")  # the settings that can name the user's code


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `defend.fit`, and a recipe's `[train]` table."""

    epochs: int = 5
    """How many passes to make over the training data."""
    batch_size: int = 128
    """The examples in one step. `fit` takes a loader's own batch size if you give none."""
    focus: float = 1.0
    """Attack and learn from only this share of each batch: mostly the examples that are nearest
    to being misclassified. It saves time where most examples are easy, as on MNIST. The loss
    that is reported is theirs."""
    optimizer: Any = "adam"
    """`adam`, `sgd`, `muon` or `powerprop`; or a torch optimiser, its class, or a function of the
    weights. `powerprop` is Adam on the weights' square roots. It makes them sparse, which suits
    `ibp`."""
    learning_rate: float = 2e-3
    """The rate at the peak of the schedule."""
    muon_rate: float = 0.02
    """Muon's peak rate. Muon updates the weight matrices between the first layer and the last,
    and Adam updates the rest at `learning_rate`."""
    schedule: Sequence[tuple[float, float]] = ((0.0, 0.05), (0.2, 1.0), (1.0, 0.0))
    """Pairs of the share of training done and the share of the peak rate, joined by lines."""
    scheduler: Any = None
    """A torch scheduler, or a function of the optimiser that makes one. It replaces `schedule`."""
    scheduler_every: Literal["step", "epoch"] | None = None
    """Whether that scheduler steps after each `step` or each `epoch`. By default `OneCycleLR`
    and `CyclicLR` do the first, and all others the second."""
    momentum: float = 0.9
    """The momentum of SGD and Muon, and Adam's β₁."""
    final_momentum: float | None = None
    """SGD's momentum moves to this value in a straight line."""
    weight_decay: float = 0.0
    """For all but SGD it is applied apart from the gradient, as in AdamW."""
    average: float | None = None
    """The decay of a moving average of the weights, such as 0.995. The average is then what is
    probed and kept."""
    ramp: float | None = None
    """The share of training over which ε rises from 0. By default it is 0 for `plain`, `noise`
    and `goodfellow`, and 0.3 for the other objectives."""
    overshoot: float = 1.0
    """Train at this multiple of ε. Probing and evaluation stay at ε."""
    shift: int = 0
    """Move each training image at random, by up to this many pixels each way."""
    affine: float = 0.0
    """Turn, scale and shear each image at random. Each entry of its matrix moves by up to this
    much, and no new grey appears. Like `shift`, it leaves inputs that are not images alone."""
    augment: Any = None
    """Your function of a batch, `(x)` or `(x, y)`. It runs on the device, after those two."""
    augment_until: float = 1.0
    """The share of training after which all augmentation stops."""
    max_grad_norm: float | None = None
    """Scale the gradient down where its norm is above this."""
    max_weight_norm: float | None = None
    """Cap the norm of each unit's incoming weights at this."""
    l1_decay: float = 0.0
    """In each step, move each weight toward 0 by this times the learning rate. Sparse weights
    give tighter interval bounds."""
    select: Metric | None = None
    """Keep the epoch with the best validation `clean_accuracy`, `fgsm_accuracy` or
    `robust_accuracy`, and not the last."""
    patience: int | None = None
    """Stop after this many epochs without a better `select`, which then defaults to
    `robust_accuracy`."""
    precision: Precision = "auto"
    """The number format of training: `float32` or `bfloat16`. `auto` means bfloat16 on a CPU
    that has instructions for it, and elsewhere the model's own, with torch's TF32 flags as you
    set them. Interval bounds and an audit's attacks never use bfloat16 or TF32."""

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
        require(0 < self.focus <= 1, f"focus must be above 0 and at most 1, not {self.focus}.")
        require(1 <= self.overshoot <= 2, "overshoot must be between 1 and 2.")
        times = []
        with suppress(TypeError, ValueError):  # they are not pairs of numbers
            times = [at for at, rate in self.schedule if 0 <= at <= 1 and 0 <= rate < math.inf]
        require(
            times and len(times) == len(self.schedule) and times == sorted(times),
            "schedule must list [progress, rate] pairs, with progress rising from 0 to 1.",
        )

    def share_at(self, progress: float) -> float:
        """The share of the peak rate that the schedule gives."""
        times, rates = zip(*self.schedule, strict=True)
        return float(np.interp(progress, times, rates))
