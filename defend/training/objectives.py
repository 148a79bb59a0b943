"""Training objectives. Each is a way of perturbing a batch and a loss on the result.

In a loop of your own: `objective(model, x, y).backward()`.
"""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.attacks.geometry import UNIT, Bounds, box, check_eps, clip, uniform
from defend.attacks.margins import classify
from defend.bounds.intervals import worst_logits
from defend.errors import require
from defend.training.crafting import ascend, crafting, loss_and_input_gradient, unfading_loss


def _cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(classify(model, x), y)


@dataclass(frozen=True)
class Objective(ABC):
    """A loss on a batch `x` (N, ...) with labels `y` (N,), against an L∞ budget of `eps`."""

    eps: float
    _: KW_ONLY
    bounds: Bounds = UNIT
    default_ramp: ClassVar[float] = 0.0  # the share of training over which `fit` brings ε in

    def __post_init__(self) -> None:
        check_eps(self.eps, self.bounds)

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, *, ramp: float = 1.0) -> Tensor:
        """The mean loss, ready for `backward()`, at `ramp` times the budget."""
        return self.loss(model, x, y, self.eps * ramp)

    @abstractmethod
    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor: ...


@dataclass(frozen=True)
class Plain(Objective):
    """J(x, y), the cross-entropy."""

    eps: float = 0.0

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        return _cross_entropy(model, x, y)


@dataclass(frozen=True)
class Noise(Objective):
    """J(x + δ, y) with δ uniform in ±ε, or ±ε itself: Goodfellow et al.'s two controls."""

    eps: float = 0.25
    kind: Literal["uniform", "sign"] = "uniform"
    clip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.kind in ("uniform", "sign"), f"kind is uniform or sign, not {self.kind!r}.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        noise = uniform(x).sign() if self.kind == "sign" else uniform(x)
        return _cross_entropy(model, clip(x + eps * noise, self.bounds if self.clip else None), y)


@dataclass(frozen=True)
class Goodfellow(Objective):
    """α·J(x, y) + (1 − α)·J(x + ε·sign ∇ₓJ, y) (Goodfellow, Shlens and Szegedy 2015).

    `clip` keeps the perturbed input inside the bounds. `labels="predicted"` crafts against the
    model's own guess, which avoids label leaking. `dropout=False` crafts with dropout off.
    """

    eps: float = 0.25
    alpha: float = 0.5
    clip: bool = True
    labels: Literal["true", "predicted"] = "true"
    dropout: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.alpha <= 1, f"alpha must be between 0 and 1, not {self.alpha}.")
        require(
            self.labels in ("true", "predicted"),
            f"labels is true or predicted, not {self.labels!r}.",
        )

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        def attack_loss(logits: Tensor) -> Tensor:
            return unfading_loss(logits, y if self.labels == "true" else logits.argmax(1))

        if self.alpha > 0 and self.labels == "true" and self.dropout:
            # The attack's gradient is the clean term's, so one backward pass serves both.
            clean, gradient = loss_and_input_gradient(model, x, y, self.alpha)
            perturbed = x.detach().add(gradient.sign(), alpha=eps)
        else:
            perturbed = ascend(model, x, attack_loss, [eps], None, dropout=self.dropout)
            clean = self.alpha * _cross_entropy(model, x, y) if self.alpha > 0 else x.new_zeros(())
        perturbed = clip(perturbed, self.bounds if self.clip else None)
        return clean + (1 - self.alpha) * _cross_entropy(model, perturbed, y)


@dataclass(frozen=True)
class RandomFGSM(Objective):
    """One step of `step`·ε from a start uniform in ±`noise`·ε (Wong, Rice and Kolter 2020).

    `noise=2, step=1, project=False` is N-FGSM (de Jorge et al. 2022).
    """

    eps: float = 0.3
    step: float = 1.25
    noise: float = 1.0
    project: bool = True
    default_ramp = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.step > 0 and self.noise >= 0, "step must be positive and noise at least 0.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        # Clipping the start would halve the noise on black pixels, and invite overfitting.
        start = x + self.noise * eps * uniform(x)
        within = box(x, eps, self.bounds) if self.project else None
        perturbed = ascend(model, start, partial(unfading_loss, y=y), [self.step * eps], within)
        return _cross_entropy(model, clip(perturbed, self.bounds), y)


@dataclass(frozen=True)
class _MultiStep(Objective):
    """`steps` signed steps. Each is `step_size` long, or by default they shrink from 1.25·ε."""

    eps: float = 0.3
    steps: int = 4
    step_size: float | None = None
    default_ramp = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, f"steps must be at least 1, not {self.steps}.")
        require(self.step_size is None or self.step_size > 0, "step_size must be positive.")

    def sizes(self, eps: float) -> list[float]:
        if self.step_size is not None:
            return [self.step_size] * self.steps
        return [1.25 * eps * 0.13 ** (i / self.steps) for i in range(self.steps)]

    def worst_case(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        within = box(x, eps, self.bounds)
        start = (x + eps * uniform(x)).clamp_(*within)
        return ascend(model, start, partial(unfading_loss, y=y), self.sizes(eps), within)


@dataclass(frozen=True)
class PGD(_MultiStep):
    """max J(x + δ, y) over ‖δ‖∞ ≤ ε, by signed steps from a random start (Madry et al. 2018)."""

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        return _cross_entropy(model, self.worst_case(model, x, y, eps), y)


@dataclass(frozen=True)
class TRADES(_MultiStep):
    """J(x, y) + β·max KL(p(x) ‖ p(x + δ)) over ‖δ‖∞ ≤ ε (Zhang et al. 2019)."""

    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.beta >= 0, f"beta must be at least 0, not {self.beta}.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        def divergence(logits: Tensor, clean: Tensor) -> Tensor:
            log_p, log_q = clean.log_softmax(1), logits.log_softmax(1)
            return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

        with crafting(model, dropout=False), torch.no_grad():
            attack_loss = partial(divergence, clean=classify(model, x))
        within = box(x, eps, self.bounds)
        start = (x + 0.001 * torch.randn_like(x)).clamp_(*within)
        perturbed = ascend(model, start, attack_loss, self.sizes(eps), within, dropout=False)
        clean = classify(model, x)
        return F.cross_entropy(clean, y) + self.beta * divergence(classify(model, perturbed), clean)


@dataclass(frozen=True)
class IBP(_MultiStep):
    """J on the worst logits that interval bounds allow (Gowal et al. 2018).

    Below 1, `weight` blends those logits with the ones that `steps` of PGD reach, which trades
    certified for true accuracy (De Palma et al. 2024).
    """

    steps: int = 1
    weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.weight <= 1, f"weight must be above 0 and at most 1, not {self.weight}.")

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        logits = worst_logits(model, *box(x, eps, self.bounds), y)
        if self.weight < 1:
            attacked = classify(model, self.worst_case(model, x, y, eps))
            logits = torch.lerp(attacked, logits, self.weight)
        return F.cross_entropy(logits, y)


OBJECTIVES: dict[str, type[Objective]] = {
    "plain": Plain,
    "noise": Noise,
    "goodfellow": Goodfellow,
    "random-fgsm": RandomFGSM,
    "pgd": PGD,
    "trades": TRADES,
    "ibp": IBP,
}
