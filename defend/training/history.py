"""What training records."""

from dataclasses import dataclass

from torch import Tensor


class Stop(Exception):
    """Raise this in `on_step` or `on_epoch` to end training early, as if it had run its course."""


@dataclass(frozen=True)
class Step:
    """One update. `loss` stays on the device, since reading it would make that wait."""

    step: int  # counted from 1, over all epochs
    epoch: int
    loss: Tensor
    eps: float
    learning_rate: float


@dataclass(frozen=True)
class Epoch:
    """One pass over the data. The accuracies are on validation data, when there is some."""

    epoch: int
    loss: float
    eps: float
    learning_rate: float
    seconds: float
    clean_accuracy: float | None = None
    fgsm_accuracy: float | None = None
    robust_accuracy: float | None = None


@dataclass(frozen=True)
class History:
    """`kept_epoch` gave the final weights; `overfit_epoch` first lost multi-step robustness."""

    epochs: tuple[Epoch, ...]
    kept_epoch: int
    overfit_epoch: int | None
    precision: str  # the number format of the forward and backward passes
    environment: dict[str, str]  # versions and hardware

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)
