"""Random changes to training images that keep their class."""

import inspect
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.data.held import Batch
from defend.errors import DefendError, require
from defend.plugins import given_or_named, users_code
from defend.threats.box import Box
from defend.threats.rows import uniform
from defend.training.settings import Settings


def shifted(x: Tensor, most: int) -> Tensor:
    """Each image moved by up to `most` pixels each way. Its edges repeat into the gap."""
    windows = F.pad(x, [most] * 4, "replicate").unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
    down, across = torch.randint(2 * most + 1, (2, len(x)), device=x.device)
    return windows[torch.arange(len(x), device=x.device), :, down, across]


def warped(x: Tensor, affine: float) -> Tensor:
    """Each image turned, scaled and sheared: each entry of its matrix moves by up to `affine`.

    Every pixel takes the value of its nearest source, so no new grey appears.
    """
    matrices = torch.eye(2, device=x.device) + affine * uniform(x.new_empty(len(x), 2, 2))
    down, across = (torch.arange(1 - n, n, 2, device=x.device) / n for n in x.shape[2:])
    pixels = torch.cartesian_prod(down, across).flip(1).to(x.dtype)
    # One product for the whole batch; `affine_grid` takes one for each image, which is slower.
    grid = (matrices.flatten(0, 1) @ pixels.T).view(len(x), 2, *x.shape[2:])
    return F.grid_sample(x, grid.movedim(1, 3), "nearest", "border", align_corners=False)


def _takes_labels(function: Any) -> bool:
    parameters = inspect.signature(
        function.forward if isinstance(function, nn.Module) else function
    ).parameters
    needed = (p for p in parameters.values() if p.default is p.empty)
    return sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in needed) == 2


class Augmentation:
    """The built-in changes that the settings ask for, and then the user's own."""

    def __init__(self, plan: Settings, box: Box) -> None:
        self.plan, self.own = plan, given_or_named(plan.augment, "augmentation")
        self._with_labels = self.own is not None and _takes_labels(self.own)
        self._unchecked: Box | None = box

    def __call__(self, x: Tensor, y: Tensor, progress: float) -> Batch:
        plan = self.plan
        if progress > plan.augment_until:
            return x, y
        if x.dim() == 4:
            x = warped(x, plan.affine) if plan.affine else x
            x = shifted(x, plan.shift) if plan.shift else x
        elif plan.shift or plan.affine:
            warnings.warn("shift and affine are left out: the inputs are not images.", stacklevel=1)
        if self.own is None:
            return x, y
        with users_code("The augmentation"):
            x, y = self.own(x, y) if self._with_labels else (self.own(x), y)
        if self._unchecked:  # only the first batch, since looking makes the device wait
            require(isinstance(x, Tensor) and len(x) == len(y), "augment must return the batch.")
            try:
                self._unchecked.check(x)
            except DefendError as error:
                raise DefendError(f"After augment: {error}") from error
            self._unchecked = None
        return x, y
