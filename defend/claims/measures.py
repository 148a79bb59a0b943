"""Figures measured as papers measured them, for a reproduction's claims.

Each function gives the figure that is judged, under `VALUE`, and others that belong beside it. A
tensor has one value for each image, and stands for their mean; NaN leaves an image out.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from defend.attacks.deepfool import Status, deepfool
from defend.attacks.gradient import fgsm, pgd
from defend.data.held import Batch
from defend.data.splits import sample
from defend.errors import DefendError
from defend.targets.margins import soft_margin
from defend.targets.target import attack_all, examine
from defend.threats.box import UNIT, Box
from defend.threats.budgets import norm_named

VALUE = "value"
Figures = dict[str, float | Tensor]


@dataclass(frozen=True)
class Subject:
    """What a measure or a drawing is given. `x` and `y` are the test set."""

    model: nn.Module
    source: nn.Module  # the model that FGSM examples are made on
    x: Tensor
    y: Tensor
    mean_image: Tensor  # of the training set
    robust_accuracy: float
    survived: Tensor | None = None  # the audit's verdict on each of its images
    training: Batch | None = None  # a sample of the training set
    also: Mapping[str, nn.Module] = field(default_factory=dict)  # further models, by variant


def _answers(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    """Where the model is right, and its confidence in each answer."""
    with examine(model, x, Box()) as net:

        def answer(x: Tensor, y: Tensor) -> list[Tensor]:
            logits = net.logits(x)
            return [net.predict(x, logits) == y, logits.softmax(1).amax(1)]

        return attack_all(net, x, y, answer)


def _right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return _answers(model, x, y)[0]


def _mean(values: Tensor) -> float:
    return float(values.double().mean())


def _signs(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    """FGSM's direction from float32 cross-entropy, as in papers; then from the exact gradient."""

    def saturating(logits: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), y, reduction="none")

    with examine(model, x, Box()) as net:
        losses = saturating, soft_margin
        return attack_all(
            net, x, y, lambda x, y: [net.exact_gradient(x, j, y)[1].sign() for j in losses]
        )


def clean_accuracy(s: Subject) -> Figures:
    """The share of the test set that is classified rightly."""
    return {VALUE: _right(s.model, s.x, s.y)}


def clean_error(s: Subject) -> Figures:
    """The share of the test set that is classified wrongly."""
    return {VALUE: ~_right(s.model, s.x, s.y)}


def robust_accuracy(s: Subject) -> Figures:
    """The audit's figure, which stands in for AutoAttack's."""
    return {VALUE: s.robust_accuracy if s.survived is None else s.survived}


def under_fgsm(
    s: Subject,
    eps: float = 0.25,
    clip: bool = True,
    figure: Literal["accuracy", "error", "confidence", "confidence on mistakes"] = "accuracy",
) -> Figures:
    """A `figure` under FGSM: `accuracy`, `error`, `confidence` or `confidence on mistakes`.

    An image that is misclassified clean counts as wrong. The gradient is that of float32
    cross-entropy, as in papers, and the exact gradient's figure stands beside it.
    """
    clean, (papers, exact) = _right(s.model, s.x, s.y), _signs(s.source, s.x, s.y)

    def measure(direction: Tensor, clip: bool) -> Tensor:
        attacked = Box.of(UNIT if clip else None).clip(s.x.add(direction, alpha=eps))
        right, confidence = _answers(s.model, attacked, s.y)
        shown = {
            "accuracy": clean & right,
            "error": ~(clean & right),
            "confidence": confidence,
            "confidence on mistakes": confidence[~right],
        }
        return shown[figure]

    figures: Figures = {VALUE: measure(papers, clip), "exact gradient": measure(exact, clip)}
    return figures if clip else figures | {"clipped": measure(exact, True)}


def under_pgd(
    s: Subject,
    eps: float = 0.3,
    steps: int = 40,
    step_size: float = 0.01,
    restarts: int = 1,
    random_start: bool = True,
    n: int = 2000,
) -> Figures:
    """Accuracy under PGD, on a random sample of `n` images."""
    x, y = (t[sample(len(s.x), n)] for t in (s.x, s.y))
    attacked = pgd(
        s.model,
        x,
        y,
        eps,
        steps=steps,
        step_size=step_size,
        restarts=restarts,
        random_start=random_start,
    )
    return {VALUE: _right(s.model, x, y) & _right(s.model, attacked, y)}


def papers_deepfool(model: nn.Module, x: Tensor, norm: float = 2) -> Tensor:
    """The perturbations that the paper's algorithm finds; NaN where it fails."""
    found = deepfool(model, x, norm=norm, bounds=None, refine=0, candidates=None)
    change = found.adversarial - x
    change[found.status != Status.FOOLED] = math.nan
    return change


def _least_eps(model: nn.Module, x: Tensor, y: Tensor, direction: Tensor) -> float:
    """The least ε, to 0.001, at which a step along `direction` misclassifies 90%; or else NaN."""
    rows = sample(len(x), 2000)
    x, y, direction = x[rows], y[rows], direction[rows]
    low, high = 0.0, 2.0
    while high - low > 0.001:
        middle = (low + high) / 2
        enough = _mean(_right(model, x + middle * direction, y)) <= 0.1
        low, high = (low, middle) if enough else (middle, high)
    return high if high < 2 else math.nan


def fgsm_at_90(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    """The DeepFool paper's FGSM perturbations: from cross-entropy, then from the exact gradient."""
    return [_least_eps(model, x, y, sign) * sign for sign in _signs(model, x, y)]


def rho(
    s: Subject, attack: Literal["deepfool", "fgsm"] = "deepfool", norm: float = 2, n: int = 2000
) -> Figures:
    """The mean of ‖r‖/‖x‖, with the mean image taken off x, as DeepFool's authors had it."""
    x, y = (t[sample(len(s.x), n)] for t in (s.x, s.y))
    length = norm_named(norm)(1).length

    def ratio(change: Tensor, images: Tensor) -> Tensor:
        return length(change) / length(images)

    if attack == "deepfool":
        change = papers_deepfool(s.model, x, norm)
        return {VALUE: ratio(change, x - s.mean_image), "over raw images": ratio(change, x)}
    papers, exact = (ratio(change, x - s.mean_image) for change in fgsm_at_90(s.model, x, y))
    return {VALUE: papers, "exact gradient": exact}


def _hyperplane(model: nn.Module) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """w, and the activation w·x + b."""
    weights = [weight.detach().cpu() for weight in model.parameters()]
    if len(weights) != 2 or len(weights[0]) != 1:
        raise DefendError("This measure needs the logistic model.")
    w, b = weights[0][0], weights[1]
    return w, lambda x: x.flatten(1) @ w + b


def _furthest_from(ratios: Tensor, expected: float) -> Figures:
    return {VALUE: float(ratios[(ratios - expected).abs().argmax()])}


def activation_shift(
    s: Subject, eps: float = 0.05, relative: bool = False, per_weight: bool = False
) -> Figures:
    """How far FGSM moves a linear model's activation.

    `relative` gives that over ε‖w‖₁, on the worst point; `per_weight`, over the mean of |w|.
    """
    w, activation = _hyperplane(s.model)
    shift = (activation(fgsm(s.model, s.x, s.y, eps, bounds=None)) - activation(s.x)).abs()
    if per_weight:
        return {VALUE: _mean(shift / w.abs().mean()), "at the trained weights": _mean(shift)}
    return _furthest_from(shift / (eps * w.abs().sum()), 1) if relative else {VALUE: _mean(shift)}


def hyperplane_ratio(s: Subject) -> Figures:
    """DeepFool's distance, less its 2% overshoot, over |w·x + b|/‖w‖₂, on the worst point."""
    w, activation = _hyperplane(s.model)
    found = papers_deepfool(s.model, s.x).flatten(1).norm(dim=1) / 1.02
    return _furthest_from(found * w.norm() / activation(s.x).abs(), 1)


_SHARES = (clean_accuracy, clean_error, robust_accuracy, under_fgsm, under_pgd)
MEASURES: dict[str, Callable[..., Figures]] = {
    measure.__name__: measure for measure in (*_SHARES, rho, activation_shift, hyperplane_ratio)
}
SHARES = tuple(measure.__name__ for measure in _SHARES)
