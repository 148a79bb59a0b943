"""A stand-in gradient that passes through the steps of a model that have none.

This is the backward-pass differentiable approximation of Athalye, Carlini and Wagner (2018).
The model's outputs are not changed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from defend.targets.adapter import Adapted

_FLAT = ("round", "floor", "ceil", "trunc", "sign", "clamp", "clip", "clamp_min", "clamp_max")
_SATURATING = ("sigmoid", "tanh")
_LEAVING = ("numpy", "__array__", "tolist", "item")
_LOOKING = ("__get__", "__len__", "dim", "size", "numel", "detach", "cpu", "is_floating_point")
_LEAST_LIKENESS = 0.2
_FILTER, _FITTED = 5, 8  # the side of a fitted filter, and the images that it is fitted to


def _with_slope(value: Tensor, source: Tensor, slope: Tensor | float = 1.0) -> Tensor:
    """`value`, whose gradient also flows to `source` as if it were `slope` times that."""
    return value + (slope * (source - source.detach())).to(value)


def _line(source: Tensor, cut: Tensor) -> tuple[float, float]:
    """The size of their correlation, and the slope of the line that best gives `cut`."""
    a, b = (t.detach().flatten().float() for t in (source, cut))
    a, b = a - a.mean(), b - b.mean()
    product, scale = float(a @ b), float(a.norm() * b.norm())
    return (abs(product) / scale, product / float(a @ a)) if scale > 0 else (0.0, 0.0)


def _filtered(source: Tensor, cut: Tensor, error: Tensor) -> Tensor | None:
    """`source` through the small linear filter that best gives `cut`, as a blur would.

    None unless that halves the mean squared `error` of taking each pixel by itself.
    """
    if source.dim() != 4 or min(source.shape[2:]) <= _FILTER or error <= 1e-4 * cut.var():
        return None
    planes = source.flatten(0, 1)[:, None]
    patches = F.unfold(planes[:_FITTED].detach(), _FILTER, padding=_FILTER // 2).mT.flatten(0, 1)
    wanted = cut.flatten(0, 1)[:_FITTED].flatten().to(patches)
    patches, wanted = patches - patches.mean(0), wanted - wanted.mean()
    gram = patches.T @ patches
    gram.diagonal().mul_(1 + 1e-4).add_(1e-12)
    kernel = torch.linalg.solve(gram, patches.T @ wanted)
    if (patches @ kernel - wanted).square().mean() > error / 2:
        return None
    return F.conv2d(planes, kernel.view(1, 1, _FILTER, _FILTER), padding="same").reshape(
        source.shape
    )


class _Passing(TorchFunctionMode):
    """Follows the tensors that depend on the input, and mends the chain where it is cut."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.count, self.live = len(x), [x]

    def _is_batch(self, value: Any) -> bool:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        is_data = is_float and not isinstance(value, nn.Parameter)
        return bool(is_data and value.dim() and len(value) == self.count)

    def mended(self, cut: Any) -> Any:
        """A batch with no gradient is joined to the one with a gradient that it most resembles."""
        if not self._is_batch(cut):
            return cut
        # A user's own autograd function may say that it has no gradient by giving zeros.
        if cut.requires_grad and not isinstance(cut.grad_fn, torch.autograd.function.FunctionCtx):
            return cut
        sized = [t.reshape(cut.shape).to(cut) for t in self.live[::-1] if t.numel() == cut.numel()]
        fits = [(*_line(source, cut), source) for source in sized]
        # Among nearly equal ones, the latest keeps most of the model's own gradient.
        likeness, slope, source = max(fits, key=lambda fit: round(fit[0], 1), default=(0, 0, cut))
        if likeness < _LEAST_LIKENESS:
            return cut
        filtered = _filtered(source, cut, (1 - likeness**2) * cut.var())
        return _with_slope(cut, slope * source if filtered is None else filtered)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_set_grad_enabled":  # a `no_grad` inside the model
            return None
        if name in _LEAVING:
            return func(args[0].detach(), *args[1:], **kwargs)
        if name in _LOOKING or not any(map(self._is_batch, args)):
            return func(*args, **kwargs)
        in_place = name.endswith("_") and not name.endswith("__")
        kept = args[: int(in_place)]
        args = (*kept, *map(self.mended, args[len(kept) :]))
        first = args[0]
        if name.rstrip("_") in _FLAT and first.requires_grad:
            out = _with_slope(func(first.detach().clone(), *args[1:], **kwargs), first)
            out = first.copy_(out) if in_place else out
        elif name in ("floor_divide", "__floordiv__") or kwargs.get("rounding_mode"):
            out = _with_slope(func(first.detach(), *args[1:], **kwargs), first / args[1])
        else:
            out = func(first, *args[1:], **kwargs)
        if name in _SATURATING and first.requires_grad:
            out = _with_slope(out, first, 1e-3 * (first.detach().abs() > 15))
        if self._is_batch(out) and out.requires_grad and torch.is_grad_enabled():
            self.live.append(out)
        return out


class StraightThrough(nn.Module):
    """`net`, with rounding, thresholds, `detach` and code outside torch passed straight through."""

    gives_logits = True

    def __init__(self, net: Adapted) -> None:
        super().__init__()
        self.model = net

    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self.model(x)  # type: ignore[no-any-return]
        with _Passing(x):
            return self.model(x)  # type: ignore[no-any-return]
