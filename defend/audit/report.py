"""What an evaluation finds."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from defend.audit import findings
from defend.audit.distances import Distances
from defend.audit.findings import Finding
from defend.audit.ledger import Ledger
from defend.audit.statistics import Accuracy, Curve
from defend.targets.gradients import Source
from defend.threats.box import Bounds
from defend.threats.threat import Threat

_CURVE_STEPS = 60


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

    threat: Threat
    effort: str
    clean: Accuracy
    fgsm: Curve
    audited_fgsm: Curve  # on the same images as `worst_case`
    ledger: Ledger
    adversarial: Tensor  # for each audited image, the worst input found under the threat
    cascaded: tuple[float, ...]  # the sizes that had the whole cascade of attacks
    deepfool: dict[str, Distances]  # "l2", "linf", and "l1" under an L1 threat
    deepfool_algorithm: str
    gradient: Source  # where the attacks' gradients came from
    randomised: bool  # if so, each accuracy is the expected one
    uncertified: str | None  # why there is no certificate
    observed: tuple[Finding, ...]  # the findings that do not follow from the ledger
    examples: tuple[Example, ...]  # the same few images at each size, then at their worst
    architecture: str  # the model's layers, and how many weights it has
    environment: dict[str, str]  # versions and hardware

    @property
    def eps(self) -> float:
        """The threat's size. For a union that is 1, and curves count in multiples of it."""
        return self.threat.size

    @property
    def bounds(self) -> Bounds:
        return self.threat.box.spec

    @property
    def n(self) -> int:
        return len(self.ledger)

    @property
    def audited(self) -> dict[str, Accuracy | None]:
        """Clean, FGSM, robust and certified accuracy, all on the audited images."""
        return self.ledger.accuracies

    @property
    def robust(self) -> Accuracy:
        """What survived every attack: an upper bound on the truth."""
        return self.ledger.robust_accuracy

    @property
    def certified(self) -> Accuracy | None:
        """What is proved safe: a lower bound."""
        return self.audited["certified"]

    @property
    def members(self) -> dict[str, Accuracy]:
        """Robust accuracy under each member of a union."""
        return self.ledger.each(self.ledger.members)

    @property
    def attacks(self) -> dict[str, Accuracy]:
        """Accuracy under each of the user's own attacks alone."""
        return self.ledger.each(self.ledger.attacks)

    @cached_property
    def worst_case(self) -> Curve:
        """Accuracy under every attack. It is looser at the sizes that are not `cascaded`."""
        sizes = self.fgsm.epsilons
        fine = (float(f"{sizes[-1] * i / _CURVE_STEPS:.9g}") for i in range(_CURVE_STEPS))
        return self.ledger.curve(sorted({*sizes, *fine}), self.eps, randomised=self.randomised)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*findings.from_ledger(self.ledger), *self.observed)

    @property
    def gradient_masking(self) -> bool:
        return any(finding.kind == "gradient_masking" for finding in self.findings)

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
    def indices(self) -> Tensor:
        return torch.tensor(self.ledger.index, device="cpu")

    @property
    def radius(self) -> Tensor:
        radii = [math.inf if radius is None else radius for radius in self.ledger.radius]
        return torch.tensor(radii, dtype=self.adversarial.dtype, device="cpu")

    @property
    def broken_by(self) -> tuple[str | None, ...]:
        return tuple(self.ledger.broken_by)

    def __repr__(self) -> str:
        return f"Report({self.threat!r}, clean={self.clean}, robust={self.robust}, {self.findings})"

    def __str__(self) -> str:
        """In ASCII, which every console and log file can hold."""
        figures = {
            "clean accuracy": self.audited["clean"],
            "under FGSM": self.audited["fgsm"],
            **{
                f"under {name} alone": share
                for name, share in (self.attacks | self.members).items()
            },
            "under every attack, an upper bound": self.robust,
            "certified, a lower bound": self.certified or f"none. {self.uncertified}.",
        }
        lines = [f"{self.n} audited images, against {self.threat!r:.200}"]
        lines += [f"  {name}: {figure}" for name, figure in figures.items()]
        if self.clean.n > self.n:
            lines += [f"All {self.clean.n} images", f"  clean accuracy: {self.clean}"]
            lines += [f"  under FGSM: {self.fgsm.at(self.eps)}"]
        return "\n".join(lines + [finding.message for finding in self.findings])
