"""Signs that a model is less robust than a gradient attack makes it look."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from defend.audit.report import Finding

MASKING_GAP = 0.2
_SEARCH_GAP = 0.05
_LEAK_GAP = 0.005


def masking(fgsm: float, robust: float, eps: float) -> Iterator[Finding]:
    """Both are accuracies on the same audited images."""
    if round(fgsm - robust, 12) > MASKING_GAP:
        yield Finding(
            "gradient_masking",
            f"Gradient masking: at ε = {eps:g}, FGSM leaves {fgsm:.1%} of the audited images "
            f"correct, but stronger attacks leave {robust:.1%}. The FGSM figure is not "
            "robustness.",
        )


def search_ahead(broken_by: Sequence[str | None]) -> Iterator[Finding]:
    count = broken_by.count("square")
    if count > max(2, _SEARCH_GAP * len(broken_by)):
        yield Finding(
            "gradient_free_ahead",
            f"The gradient-free search broke {count} of {len(broken_by)} images that every "
            "gradient attack missed. This model's gradients mislead, so it may be weaker still.",
        )


def zero_gradients(flat: Tensor) -> Iterator[Finding]:
    if count := int(flat.sum()):
        yield Finding(
            "zero_gradients",
            f"Zero gradients: {count} of {len(flat)} images have none, so FGSM cannot move them.",
        )


def label_leaking(
    clean_right: Tensor, attacked_right: Tensor, epsilons: list[float]
) -> Iterator[Finding]:
    """`attacked_right` (N, E), for rising ε, does not yet count clean mistakes as wrong."""
    n, lowest, below = len(clean_right), int(clean_right.sum()), 0.0
    for eps, right in zip(epsilons, attacked_right.sum(0).tolist(), strict=True):
        exceeds_clean = right - int(clean_right.sum()) > 1
        if exceeds_clean or right - lowest > max(2, _LEAK_GAP * n):
            yield Finding(
                "label_leaking",
                f"Label leaking: accuracy on FGSM images rises from {lowest / n:.1%} at ε = "
                f"{below:g} to {right / n:.1%} at ε = {eps:g}. The model reads the label from the "
                "perturbation.",
            )
            return
        if right <= lowest:
            lowest, below = right, eps


def randomness(randomised: bool) -> Iterator[Finding]:
    if randomised:
        yield Finding(
            "randomised",
            "Randomised model: it gives different outputs for the same input in eval mode. Each "
            "verdict is one draw, and an attack that averages over many may break more images.",
        )
