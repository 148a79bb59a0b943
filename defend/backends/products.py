"""Float32 matrix products through oneDNN.

Torch's own go through MKL, which leaves AVX-512 unused on AMD's CPUs and so has half the speed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.backends import bulk

# Torch has no public name for this kernel, which its compiler uses.
_KERNEL: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEWEST = 1 << 21  # multiplications; below this the call costs more than it saves


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return dense and tensor.is_cpu and tensor.dtype == torch.float32


def _pays(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (_WIDE and _KERNEL and _is_plain(x) and _is_plain(weight)):
        return False
    if not (x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1]):
        return False
    usual = bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1])
    large = bulk.count(x) * weight.numel() >= _FEWEST
    return usual and large and not torch.is_autocast_enabled("cpu")


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return _KERNEL(x, weight, bias if bias is None else bias.contiguous(), "none", [], "")  # type: ignore[no-any-return]


class _Weights(torch.autograd.Function):
    """Stands for the weights' part in an output. An attack's backward pass never comes here."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, x: tuple[Tensor]) -> Tensor:
        ctx.save_for_backward(*x)  # in a tuple, so that autograd sees no path to it
        return weight.new_empty(()).expand(len(x[0]), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x,) = ctx.saved_tensors
        return linear(grad.T, x.T), grad.sum(0) if ctx.needs_input_grad[1] else None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, weights: tuple[Tensor, Tensor | None]) -> Tensor:
        ctx.save_for_backward(weights[0])
        return _product(x, *weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (weight,) = ctx.saved_tensors
        return linear(grad, weight.T) if ctx.needs_input_grad[0] else None, grad, None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on whichever kernel is faster."""
    if not _pays(input, weight, bias):
        return F.linear(input, weight, bias)
    if not torch.is_grad_enabled():
        return _product(input, weight, bias)
    return _Linear.apply(input, _Weights.apply(weight, bias, (input,)), (weight, bias))  # type: ignore[no-any-return]
