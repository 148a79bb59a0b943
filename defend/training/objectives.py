"""Training objectives. Each is a way of perturbing a batch and a loss on the result.

In a loop of your own: `objective(model, x, y).backward()`.
"""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.arguments import check_kind
from defend.bounds.margins import worst_logits
from defend.errors import require
from defend.targets.defaults import AUTO
from defend.targets.outputs import classify
from defend.threats.box import UNIT, Bounds, Box
from defend.threats.budgets import USUAL_SHARE, Budget, as_threat, threat_of, usual_budget
from defend.threats.rows import uniform
from defend.threats.threat import Threat
from defend.training.crafting import (
    crafting,
    has_stand_in,
    input_gradient,
    loss_and_input_gradient,
    maximise,
    unfading_loss,
    worst_of,
)


def _cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(classify(model, x), y)


def _on_worst(model: nn.Module, points: list[Tensor], y: Tensor, *, dropout: bool = True) -> Tensor:
    """The cross-entropy on each example's worst point: there is one for each member of a union."""
    if len(points) > 1:
        with crafting(model, dropout=dropout):
            points = [worst_of(model, points, partial(unfading_loss, y=y))]
    return _cross_entropy(model, points[0], y)


@dataclass(frozen=True)
class Objective(ABC):
    """A loss on a batch `x` (N, ...) with labels `y`, against the threat `eps` inside `bounds`.

    `union` says whether each example meets the worst member of a union, or each step a random one.
    """

    eps: Budget
    _: KW_ONLY
    bounds: Bounds = AUTO  # those of the threat, or else 0 to 1
    union: Literal["worst", "random"] = "worst"
    default_ramp: ClassVar[float] = 0.0  # the share of training over which `fit` brings ε in
    default_share: ClassVar[float] = USUAL_SHARE  # of the inputs' range, where ε is not given

    def __post_init__(self) -> None:
        if type(self).__module__.startswith("defend."):  # a user's annotations may be loose
            for field in fields(self):
                check_kind(field.name, getattr(self, field.name), field.type)
        require(self.union in ("worst", "random"), f"union is worst or random, not {self.union!r}.")
        auto = isinstance(self.bounds, str) and self.bounds == AUTO
        bounds = (self.eps.box if isinstance(self.eps, Threat) else UNIT) if auto else self.bounds
        vars(self)["bounds"] = Box.of(bounds).spec
        if self.eps is None:
            vars(self)["eps"] = usual_budget(self.bounds, self.default_share)
        threat_of(self.eps, self.bounds)

    def threat(self, eps: Budget | None = None) -> Threat:
        """The threat of this budget, by default the objective's own, inside its bounds."""
        return as_threat(self.eps if eps is None else eps).within(self.bounds)

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, *, ramp: float = 1.0) -> Tensor:
        """The mean loss, ready for `backward()`, at `ramp` times the budget."""
        if isinstance(self.eps, int | float):
            return self.loss(model, x, y, self.eps * ramp)
        threat = self.threat().scaled(ramp)
        return self.loss(model, x, y, threat.drawn() if self.union == "random" else threat)

    @abstractmethod
    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        """`eps` is this step's budget: a number if the objective's is one, and else a threat."""


@dataclass(frozen=True)
class Plain(Objective):
    """Ordinary training: J(x, y), the cross-entropy on clean inputs."""

    eps: Budget = 0.0

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        return _cross_entropy(model, x, y)


@dataclass(frozen=True)
class Noise(Objective):
    """Train on inputs with random noise δ: uniform in ±ε, or with `kind="sign"` ±ε itself.

    In another norm, δ is a random point of the ball, or a random one of its furthest points.
    """

    eps: Budget = None
    kind: Literal["uniform", "sign"] = "uniform"
    clip: bool = True
    default_share = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.kind in ("uniform", "sign"), f"kind is uniform or sign, not {self.kind!r}.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        threat = self.threat(eps).within(self.bounds if self.clip else None).fitted(x)
        points = [
            ball.furthest(uniform(x), x) if self.kind == "sign" else ball.sample(x)
            for ball in threat.members
        ]
        return _on_worst(model, points, y)


@dataclass(frozen=True)
class Goodfellow(Objective):
    """Train on each batch both clean and under FGSM (Goodfellow, Shlens and Szegedy 2015).

    The loss is α·J(x, y) + (1 − α)·J(x + ε·sign ∇ₓJ, y).
    `clip` keeps the perturbed input inside the bounds. `labels="predicted"` crafts against the
    model's own guess, which avoids label leaking. `dropout=False` crafts with dropout off.
    """

    eps: Budget = None
    alpha: float = 0.5
    clip: bool = True
    labels: Literal["true", "predicted"] = "true"
    dropout: bool = True
    default_share = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.alpha <= 1, f"alpha must be between 0 and 1, not {self.alpha}.")
        require(
            self.labels in ("true", "predicted"),
            f"labels is true or predicted, not {self.labels!r}.",
        )

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        def attack_loss(logits: Tensor) -> Tensor:
            return unfading_loss(logits, y if self.labels == "true" else logits.argmax(1))

        knows_weights = isinstance(model, nn.Module) and not has_stand_in(model)
        if self.alpha > 0 and self.labels == "true" and self.dropout and knows_weights:
            # The attack's gradient is the clean term's, so one backward pass serves both.
            clean, gradient = loss_and_input_gradient(model, x, y, self.alpha)
        else:
            with crafting(model, dropout=self.dropout):
                gradient = input_gradient(model, x, attack_loss)
            clean = self.alpha * _cross_entropy(model, x, y) if self.alpha > 0 else x.new_zeros(())
        threat = self.threat(eps).within(self.bounds if self.clip else None).fitted(x)
        points = [ball.furthest(gradient, x.detach()) for ball in threat.members]
        return clean + (1 - self.alpha) * _on_worst(model, points, y, dropout=self.dropout)


@dataclass(frozen=True)
class RandomFGSM(Objective):
    """One step of `step`·ε from a start uniform in ±`noise`·ε (Wong, Rice and Kolter 2020).

    `noise=2, step=1, project=False` is N-FGSM (de Jorge et al. 2022).
    """

    eps: Budget = None
    step: float = 1.25
    noise: float = 1.0
    project: bool = True
    default_ramp = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.step > 0 and self.noise >= 0, "step must be positive and noise at least 0.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        points = []
        for ball in self.threat(eps).fitted(x).members:
            # Clipping the start would halve the noise on black pixels, and invite overfitting.
            start = ball.within(None).scaled(self.noise).sample(x)
            with crafting(model):
                gradient = input_gradient(model, start, partial(unfading_loss, y=y))
            point = start.add(ball.steepest(gradient, start), alpha=self.step * ball.size)
            points.append(ball.project(point, x) if self.project else ball.box.clip(point))
        return _on_worst(model, points, y)


@dataclass(frozen=True)
class MultiStep(Objective):
    """`steps` steps of ascent. Each is `step_size` long, or by default they shrink."""

    eps: Budget = None
    steps: int = 4
    step_size: float | None = None
    default_ramp = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, f"steps must be at least 1, not {self.steps}.")
        require(self.step_size is None or self.step_size > 0, "step_size must be positive.")

    def worst_case(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        loss, threat = partial(unfading_loss, y=y), self.threat(eps)
        return maximise(model, x, loss, threat, steps=self.steps, step_size=self.step_size)


@dataclass(frozen=True)
class PGD(MultiStep):
    """Train on the worst input that several steps from a random start find (Madry et al. 2018).

    The loss is max J(x + δ, y) over ‖δ‖ ≤ ε. Each of the `steps` is `step_size` long, or by
    default they shrink from 1.25·ε.
    """

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        return _cross_entropy(model, self.worst_case(model, x, y, eps), y)


def divergence(logits: Tensor, clean: Tensor) -> Tensor:
    """KL(p(clean) ‖ p(logits)) for each example."""
    log_p, log_q = clean.log_softmax(1), logits.log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)


@dataclass(frozen=True)
class TRADES(MultiStep):
    """Learn the clean inputs, and give the same answer near them (Zhang et al. 2019).

    The loss is J(x, y) + β·max KL(p(x) ‖ p(x + δ)) over ‖δ‖ ≤ ε.
    As in its authors' code, the attack runs in eval mode and starts very near x.
    """

    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.beta >= 0, f"beta must be at least 0, not {self.beta}.")

    def worst_case(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        with crafting(model, dropout=False, batch_statistics=False), torch.no_grad():
            loss = partial(divergence, clean=classify(model, x))
        start, threat = x + 0.001 * torch.randn_like(x), self.threat(eps)
        steps, size = self.steps, self.step_size
        return maximise(
            model, x, loss, threat, steps=steps, step_size=size, start=start, eval_mode=True
        )

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        perturbed, clean = self.worst_case(model, x, y, eps), classify(model, x)
        robust = divergence(classify(model, perturbed), clean).mean()
        return F.cross_entropy(clean, y) + self.beta * robust


@dataclass(frozen=True)
class IBP(MultiStep):
    """J on the worst logits that interval bounds allow in L∞ (Gowal et al. 2018).

    Below 1, `weight` blends those logits with the ones that `steps` of PGD reach, which trades
    certified for true accuracy (De Palma et al. 2024).
    """

    steps: int = 1
    weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.weight <= 1, f"weight must be above 0 and at most 1, not {self.weight}.")
        threat = self.threat()
        require(threat.is_box, f"Interval bounds need an L∞ budget, not {threat.symbol}.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: Budget) -> Tensor:
        y = y if y.dim() == 1 else y.argmax(1)  # a bound is on the lead of one class
        with torch.enable_grad():
            logits = worst_logits(model, x, y, self.threat(eps).fitted(x))
        if self.weight < 1:
            attacked = classify(model, self.worst_case(model, x, y, eps))
            logits = torch.lerp(attacked, logits, self.weight)
        return F.cross_entropy(logits, y)
