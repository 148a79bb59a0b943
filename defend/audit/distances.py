"""DeepFool's distances, summarised."""

import math
from dataclasses import dataclass

from torch import Tensor

from defend.attacks.deepfool import Status
from defend.attacks.rows import Rows


@dataclass
class Distances(Rows):
    """Per image: the distance (0 if already wrong, ∞ if not fooled), status and iterations."""

    distance: Tensor
    status: Tensor
    iterations: Tensor
    size: Tensor  # the norm of each clean image

    def count(self, status: Status) -> int:
        return int((self.status == status).sum())

    @property
    def median(self) -> float:
        """Over the correctly classified images, a failure counting as infinitely far."""
        ranked = self.distance[self.status != Status.ALREADY_WRONG].sort().values
        if len(ranked) == 0:
            return math.nan
        return float(ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2

    @property
    def rho(self) -> float:
        """The paper's mean of ‖r‖/‖x‖, over the fooled images that are not all zero."""
        return float(
            (self.distance / self.size)[(self.status == Status.FOOLED) & (self.size > 0)].mean()
        )
