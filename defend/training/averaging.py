"""A moving average of the weights, which is what is probed and kept."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def copied(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


class Average:
    """With no `decay`, it is the weights themselves. Batch norm's statistics are averaged too."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self.model, self.decay = model, decay
        self.values = copied(model) if decay else {}

    def update(self, step: int) -> None:
        if self.decay:
            # At first it forgets faster, so that the random first weights leave no trace.
            weight = 1 - min(self.decay, (1 + step) / (10 + step))
            for name, now in self.model.state_dict().items():
                mean = self.values[name]
                mean.lerp_(now, weight) if now.is_floating_point() else mean.copy_(now)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model with the averaged weights, and then with its own again."""
        if not self.decay:
            yield
            return
        own = copied(self.model)
        try:
            self.model.load_state_dict(self.values)
            yield
        finally:
            self.model.load_state_dict(own)
