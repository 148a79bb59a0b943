"""Things about a model that change how its figures should be read.

A finding that rests on a count needs more than sampling noise could give.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from defend.audit.ledger import Ledger
from defend.audit.statistics import mcnemar, wilson
from defend.targets.gradients import Source

_MASKING_GAP, _SEARCH_GAP, _LEAK_GAP = 0.2, 0.05, 0.005
LEDGER_KINDS = ("gradient_masking", "gradient_free_ahead")
_SIGNIFICANT = 0.01
_STAND_INS = {
    "straight-through": "Straight-through gradient: the model rounds, thresholds, detaches or "
    "leaves torch, so the attacks passed their gradient straight through those steps.",
    "fitted": "Fitted gradient: the model gives no useful gradient, so the attacks used that of "
    "a network fitted to its outputs. A closer stand-in, given as surrogate=, may break more.",
    "surrogate": "Surrogate gradient: the attacks used the gradient of the given surrogate.",
}


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


def from_ledger(ledger: Ledger) -> Iterator[Finding]:
    n, fgsm, robust = len(ledger), ledger.accuracies["fgsm"], ledger.robust_accuracy.value
    assert fgsm is not None
    if wilson(n * (fgsm.value - robust), n).low > _MASKING_GAP:
        yield Finding(
            "gradient_masking",
            f"Gradient masking: FGSM leaves {fgsm.value:.1%} of the audited images correct, but "
            f"stronger attacks leave {robust:.1%}. The FGSM figure is not robustness.",
        )
    count = ledger.broken.get("square", 0)
    if count > 2 and wilson(count, n).low > _SEARCH_GAP:
        yield Finding(
            "gradient_free_ahead",
            f"The gradient-free search broke {count} of {n} images that every gradient attack "
            "missed. This model's gradients mislead, so it may be weaker still.",
        )


def about_model(source: Source, randomised: bool, flat: Tensor) -> Iterator[Finding]:
    """`flat` marks the images that had no gradient."""
    if source in _STAND_INS:
        message = f"{_STAND_INS[source]} Every verdict is the model's own."
        yield Finding("stand_in_gradient", message)
    if randomised:
        yield Finding(
            "randomised",
            "Randomised model: it gives different outputs for the same input in eval mode. The "
            "attacks averaged their gradients over draws, and each figure is the expected "
            "accuracy on fresh draws.",
        )
    if count := int(flat.sum()):
        yield Finding(
            "zero_gradients",
            f"Zero gradients: {count} of {len(flat)} images have none, so FGSM cannot move them.",
        )


def label_leaking(clean: Tensor, attacked: Tensor, sizes: list[float]) -> Iterator[Finding]:
    """`attacked` (N, sizes), for rising sizes, does not yet count clean mistakes as wrong."""
    n, lowest, below = len(clean), clean > 0.5, 0.0
    for size, right in zip(sizes, (attacked > 0.5).T, strict=True):
        gained, lost = int((right & ~lowest).sum()), int((lowest & ~right).sum())
        if gained - lost > _LEAK_GAP * n and mcnemar(gained, lost) < _SIGNIFICANT:
            yield Finding(
                "label_leaking",
                f"Label leaking: accuracy on FGSM images rises from {int(lowest.sum()) / n:.1%} at "
                f"eps = {below:g} to {int(right.sum()) / n:.1%} at eps = {size:g}. The model reads "
                "the label from the perturbation.",
            )
            return
        if gained <= lost:
            lowest, below = right, size
