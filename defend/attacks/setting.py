"""What every public attack does first: read its arguments, and take hold of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from defend.data.tensors import as_inputs, as_labels
from defend.targets.adapter import Model, as_module
from defend.targets.defaults import box_for
from defend.targets.target import Target, examine
from defend.threats.box import Bounds, Box
from defend.threats.budgets import Budget, threat_of
from defend.threats.threat import Threat


@dataclass(frozen=True)
class Setting:
    target: Target
    x: Tensor
    y: Tensor | None
    box: Box

    def threat(self, eps: Budget, norm: float | str | None = None) -> Threat:
        """Ready for the target's blocks."""
        return threat_of(eps, self.box, norm).fitted(self.target.like(self.x))


@contextmanager
def attacking(
    model: Model,
    x: Any,
    y: Any,
    bounds: Bounds,
    eps: Budget | None = None,
    *,
    surrogate: Model | None = None,
    seed: int = 0,
) -> Iterator[Setting]:
    x = as_inputs(x)
    module, labels = as_module(model, x), None if y is None else as_labels(y, len(x))
    box = box_for(module, x, bounds, eps)
    box.check(x)
    with examine(module, x, box, surrogate=surrogate, seed=seed) as target:
        yield Setting(target, x, labels, box)
