"""What an evaluation finds."""

from dataclasses import dataclass

from torch import Tensor

from defend.audit.distances import Distances
from defend.audit.statistics import Accuracy, Curve


@dataclass(frozen=True)
class Finding:
    """Something about the model that changes how its figures should be read."""

    kind: str
    message: str


@dataclass(frozen=True)
class Example:
    attack: str
    eps: float
    label: int
    predicted: int
    image: Tensor


@dataclass(frozen=True, repr=False)
class Report:
    """`clean` and `fgsm` cover all the data; the rest covers the `n` audited images."""

    eps: float
    effort: str
    bounds: tuple[float, float] | None
    clean: Accuracy
    robust: Accuracy  # survived every attack at `eps`: an upper bound on the truth
    certified: Accuracy | None  # proved safe at `eps`: a lower bound, where the layers allow one
    fgsm: Curve
    worst_case: Curve  # only `eps` had the whole cascade
    deepfool: dict[str, Distances]  # "l2" and "linf"
    deepfool_algorithm: str
    findings: tuple[Finding, ...]
    examples: tuple[Example, ...]
    # One entry for each audited image:
    indices: Tensor  # its place in the data
    adversarial: Tensor  # the worst input found within `eps`
    radius: Tensor  # the least L∞ distance at which it was seen to be misclassified
    broken_by: tuple[str | None, ...]  # the first attack that broke it at `eps`

    @property
    def clean_accuracy(self) -> float:
        return self.clean.value

    @property
    def robust_accuracy(self) -> float:
        return self.robust.value

    @property
    def certified_accuracy(self) -> float | None:
        return None if self.certified is None else self.certified.value

    @property
    def gradient_masking(self) -> bool:
        return any(finding.kind == "gradient_masking" for finding in self.findings)

    @property
    def n(self) -> int:
        return self.robust.n

    def __repr__(self) -> str:
        return (
            f"Report(eps={self.eps:g}, clean={self.clean}, robust={self.robust}, {self.findings})"
        )

    def __str__(self) -> str:
        lines = [
            f"clean accuracy: {self.clean}",
            f"under FGSM at ε = {self.eps:g}: {self.fgsm.at(self.eps)}",
            f"under every attack, an upper bound: {self.robust}",
            *([f"certified, a lower bound: {self.certified}"] if self.certified else []),
        ]
        return "\n".join(lines + [finding.message for finding in self.findings])
