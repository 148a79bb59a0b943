"""Each audited image's evidence. Every figure about those images is derived from it, here."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pydantic

from defend.audit.statistics import Accuracy, Curve, curve_of, wilson
from defend.errors import require


@dataclass(frozen=True)
class Ledger:
    """One entry for each audited image. This is also the schema of `images` in `results.json`.

    A verdict is 1 where the model is right and 0 where it is wrong. For a randomised model, it
    is the share of fresh draws on which the model was right.
    """

    index: list[int]  # its place in the data
    broken_by: list[str | None]  # the first attack that broke it within the budget
    radius: list[float | None]  # the least distance at which it was seen misclassified
    clean: list[float]
    fgsm: list[float]
    robust: list[float]  # on the worst input that was found
    certified: list[bool] | None
    members: dict[str, list[float]] = field(default_factory=dict)  # of a union, each by itself
    attacks: dict[str, list[float]] = field(default_factory=dict)  # the user's own, each by itself

    def __post_init__(self) -> None:
        proofs = zip(self.index, self.certified or (), self.broken_by, strict=False)
        unsound = [(index, attack) for index, proved, attack in proofs if proved and attack]
        require(
            not unsound,
            "Interval bounds certified an image that an attack broke (image, attack: "
            f"{unsound[:1]}). So the model computes something that the bounds do not follow, or "
            "this is a fault in defend. No figure is reported.",
        )

    @staticmethod
    def read(stored: Mapping[str, Any]) -> Ledger:
        return pydantic.TypeAdapter(Ledger).validate_python(stored)

    def __len__(self) -> int:
        return len(self.index)

    def _share(self, *verdicts: Sequence[float]) -> Accuracy:
        """The lowest of these accuracies. Only a randomised model's luck can reorder them."""
        return wilson(min(map(math.fsum, verdicts)), len(self))

    @property
    def accuracies(self) -> dict[str, Accuracy | None]:
        """On these same images, so that certified ≤ robust ≤ FGSM ≤ clean."""
        return {
            "clean": self._share(self.clean),
            "fgsm": self._share(self.clean, self.fgsm),
            "robust": self.robust_accuracy,
            "certified": None if self.certified is None else self._share(self.certified),
        }

    @property
    def robust_accuracy(self) -> Accuracy:
        alone = (*self.members.values(), *self.attacks.values())
        return self._share(self.clean, self.fgsm, self.robust, *alone)

    def each(self, verdicts: Mapping[str, list[float]]) -> dict[str, Accuracy]:
        """The accuracy under each of `members`, or under each of `attacks`."""
        return {name: self._share(self.clean, own) for name, own in verdicts.items()}

    @property
    def broken(self) -> dict[str, int]:
        return dict(Counter(filter(None, self.broken_by)))

    def curve(self, grid: list[float], eps: float, *, randomised: bool) -> Curve:
        """Accuracy under every attack at each size. It never rises, and is `robust` at `eps`."""
        radius = np.array([math.inf if r is None else r for r in self.radius])
        robust, counts = self.robust_accuracy.value * len(self), []
        for size in grid:
            verdicts = np.array(self.clean if size < eps else self.robust)
            # At its radius, a randomised model is wrong on half of the draws or more.
            count = np.where(radius > size, verdicts, np.minimum(verdicts, randomised / 2)).sum()
            counts.append(max(count, robust) if size < eps else min(count, robust))
        shares = [wilson(float(count), len(self)) for count in counts]
        return curve_of(
            grid,
            [
                self.robust_accuracy if size == eps else share
                for size, share in zip(grid, shares, strict=True)
            ],
        )

    def with_verdicts(self, attack: str, eps: float, verdicts: Sequence[list[float]]) -> Ledger:
        """After a further attack at `eps`, with its verdicts under each member of the threat."""
        robust = np.minimum(self.robust, np.min(verdicts, 0)).tolist()
        new = [
            by is None and right <= 0.5 for by, right in zip(self.broken_by, robust, strict=True)
        ]
        members = zip(self.members.items(), verdicts, strict=False)
        return replace(
            self,
            robust=robust,
            broken_by=[attack if hit else by for hit, by in zip(new, self.broken_by, strict=True)],
            radius=[eps if hit else radius for hit, radius in zip(new, self.radius, strict=True)],
            members={name: np.minimum(old, now).tolist() for (name, old), now in members},
        )
