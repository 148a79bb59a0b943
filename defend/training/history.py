"""What training records."""

from dataclasses import dataclass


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

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)
