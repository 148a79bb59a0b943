"""From whatever a model returns to logits (N, classes)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from defend.errors import DefendError

MASKED = -1e4  # a logit this low stands for a class that the model has ruled out
_LOWEST = -1e30
_KEYS = ("logits", "logit", "out", "output", "scores", "probs", "probabilities", "pred")
_SHAPING = ("Squeeze", "Unsqueeze", "View", "UnsafeView", "Select", "Reshape", "Slice", "Alias")
_AFFINE = ("Addmm", "Mm", "Mv", "Linear", "Convolution")


def pick(out: Any) -> Any:
    """The class scores in a tuple, a mapping, or an object with `.logits`."""
    if getattr(out, "logits", None) is not None:
        return out.logits
    if isinstance(out, Mapping):
        keys = [key for key in _KEYS if key in out] or list(out) * (len(out) == 1)
        if not keys:
            names = ", ".join(map(str, out))
            raise DefendError(f"The model returns {names}. Name the class scores 'logits'.")
        return pick(out[keys[0]])
    if isinstance(out, tuple | list) and out:
        return pick(out[0])
    return torch.as_tensor(out) if isinstance(out, np.ndarray) else out


def as_rows(out: Tensor, x: Tensor) -> Tensor:
    """(N, outputs) in float32 at least, also where axes of length 1 were added or squeezed."""
    dtype = torch.promote_types(torch.promote_types(out.dtype, torch.float32), x.dtype)
    return out.reshape(len(x), -1).to(x.device, dtype)


def with_both_classes(rows: Tensor) -> Tensor:
    """One logit z becomes (0, z)."""
    return torch.cat([torch.zeros_like(rows), rows], 1) if rows.shape[1] == 1 else rows


def as_logits(rows: Tensor, *, probabilities: bool) -> Tensor:
    if probabilities:
        both = torch.cat([1 - rows, rows], 1) if rows.shape[1] == 1 else rows
        # Adding keeps a gradient where a probability has underflowed, which clamping would not.
        return torch.log(both + torch.finfo(rows.dtype).tiny ** 0.5)
    return with_both_classes(rows).clamp_min(_LOWEST)


def classify(model: Any, x: Tensor) -> Tensor:
    """The logits of a model that nothing is known about, without waiting for the device."""
    if getattr(model, "gives_logits", False):
        return model(x)  # type: ignore[no-any-return]
    rows = as_rows(pick(model(x.clone())), x)
    logits = as_logits(rows, probabilities=False)
    if rows.shape[1] == 1:
        return logits
    shares = ((rows >= 0).all(1) & ((rows.sum(1) - 1).abs() < 1e-3)).all()
    return torch.where(shares, as_logits(rows.abs(), probabilities=True), logits)


def ends_in_affine(out: Tensor) -> bool:
    """Such outputs are logits, even if they all happen to lie between 0 and 1."""
    node = out.grad_fn
    while node is not None and node.name().startswith(_SHAPING):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_AFFINE)


class Squashing(TorchFunctionMode):
    """Notes the last softmax or sigmoid. Its input still has the gradient that its output loses."""

    before: Tensor | None = None
    after: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("softmax", "sigmoid") and args:
            self.before, self.after = args[0], out
        return out

    def logits_of(self, out: Tensor) -> Tensor | None:
        last = self.after
        same = last is not None and out.numel() == last.numel() and out.is_contiguous()
        return (
            self.before
            if same and last is not None and out.flatten().equal(last.flatten())
            else None
        )
