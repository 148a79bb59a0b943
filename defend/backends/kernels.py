"""CPU kernels that are faster than torch's own on small images."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from defend.backends import products, spectral

_Pair = int | tuple[int, int]
_THIN = 2  # the most input channels for which `_ThinGradient` beats oneDNN
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as glibc numbers them


@lru_cache(8)
@torch.inference_mode(False)
def _sources(shape: torch.Size, kernel: torch.Size, *geometry: tuple[int, int]) -> Tensor:
    """For each entry of each patch, the number of its pixel: from 1, and 0 in the padding."""
    numbers = torch.arange(1, shape.numel() + 1, dtype=torch.float64, device="cpu")
    return F.unfold(numbers.view(1, *shape), kernel, *geometry).long().flatten(1)


class _ThinGradient(torch.autograd.Function):
    """Attach the input gradient of `out = conv(x)` as a matrix product and a scatter.

    oneDNN vectorises this gradient over input channels, so on a grey image it is five times
    slower than this, and costs more than all the other layers of a LeNet together.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
        ctx.mark_dirty(out)
        ctx.save_for_backward(weight)
        ctx.shape, ctx.dtype = x.shape[1:], x.dtype
        ctx.sources = _sources(ctx.shape, weight.shape[2:], *map(_pair, geometry))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        filters = weight.flatten(1).T.to(grad.dtype).expand(len(grad), -1, -1)
        patches = torch.bmm(filters, grad.flatten(2)).to(ctx.dtype)
        # This is `fold`, which takes three times as long.
        sums = patches.new_zeros(len(grad), 1 + ctx.shape.numel())
        sums.scatter_add_(1, ctx.sources.expand(len(grad), -1), patches.flatten(1))
        return grad, sums[:, 1:].reshape(-1, *ctx.shape).contiguous(), None, None


def _pair(value: _Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Pair = 1,
    padding: _Pair | str = 0,
    dilation: _Pair = 1,
    groups: int = 1,
) -> Tensor:
    # A channels-last weight makes the output, and so every layer after it, channels-last.
    weight = weight.to(memory_format=torch.channels_last)
    if groups > 1 or isinstance(padding, str) or input.dim() != 4 or not input.is_cpu:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    if _pair(stride) == _pair(dilation) == (1, 1) and spectral.pays(input, weight, _pair(padding)):
        return spectral.convolve(input, weight, bias, _pair(padding))
    if input.shape[1] > _THIN or not input.requires_grad:
        return F.conv2d(input, weight, bias, stride, padding, dilation)
    out = F.conv2d(input.detach(), weight, bias, stride, padding, dilation)
    return _ThinGradient.apply(out, input, weight, (dilation, padding, stride))  # type: ignore[no-any-return]


def _max_pool2d(input: Tensor, kernel_size: _Pair, stride: Any = None, **options: Any) -> Tensor:
    halves = kernel_size in (2, (2, 2)) and stride in (None, 2, (2, 2))
    even = input.shape[-1] % 2 == input.shape[-2] % 2 == 0
    plain = not options.get("padding") and options.get("dilation", 1) == 1
    if input.requires_grad or not (halves and even and plain):
        return F.max_pool2d(input, kernel_size, stride, **options)  # type: ignore[no-any-return]
    # The built-in kernel works out the arg-max even when no gradient needs it.
    rows = torch.maximum(input[..., ::2, :], input[..., 1::2, :])
    return torch.maximum(rows[..., ::2], rows[..., 1::2])


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if inplace or not (training and 0 < p < 1):
        return F.dropout(input, p, training, inplace)
    # The built-in kernel draws a double for each value; one draw here gives 16 bits to four.
    words = input.new_empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: input.numel()].view(input.shape)
    keep = draws.float().add_(2**15 + 1 - round(p * 2**16)).clamp_(0, 1)
    return input * keep.div_(1 - p).to(input.dtype)


def _view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`x.view(-1, n)` cannot flatten a channels-last tensor."""
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        tensor = tensor.contiguous()
    return tensor.view(*args, **kwargs)


def _channels_last(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None else grad.contiguous(memory_format=torch.channels_last)


def flatten(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The gradient comes back in the input's layout: activations are slow on a mix of two."""
    if input.grad_fn and input.dim() == 4 and input.stride(1) == 1:
        input.register_hook(_channels_last)
    return input.flatten(*args, **kwargs)


_SAME_RESULT: dict[Any, Callable[..., Tensor]] = {
    F.conv2d: conv2d,
    F.linear: products.linear,
    F.max_pool2d: _max_pool2d,
    Tensor.view: _view,
    Tensor.flatten: flatten,
    torch.flatten: flatten,
}


class Kernels(TorchFunctionMode):
    """Calls the faster kernels in place of torch's. The faster `dropout` draws other masks."""

    def __init__(self, *, dropout: bool) -> None:
        super().__init__()
        self.faster = _SAME_RESULT | {F.dropout: _dropout} if dropout else _SAME_RESULT

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `torch.func` cannot follow the gradients that these kernels work out themselves.
        plain = torch._C._are_functorch_transforms_active()
        return (func if plain else self.faster.get(func, func))(*args, **(kwargs or {}))


@cache
def keep_freed_memory() -> None:
    """glibc would return freed activations to the system after each step, and fault them back in.

    That costs a wide network a sixth of its time, so glibc is told to keep up to 512 MiB.
    """
    if platform.libc_ver()[0] == "glibc":
        tune = ctypes.CDLL(None).mallopt
        for largest in (32 << 20, 128 << 20):  # before 2.35, glibc refuses the second
            tune(_MMAP_THRESHOLD, largest)
        tune(_TRIM_THRESHOLD, 512 << 20)
