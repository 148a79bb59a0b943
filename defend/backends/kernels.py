"""Run any module on faster CPU kernels, without changing the module or what it computes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from defend.backends.device import has_fast_bfloat16, mode

_Pair = int | tuple[int, int]
_THIN = 2  # the most input channels for which `_ThinGradient` beats oneDNN


class _ThinGradient(torch.autograd.Function):
    """Attach the input gradient of `out = conv(x)` as a matrix product and a fold.

    oneDNN vectorises this gradient over input channels, so on a grey image it is five times
    slower than this, and costs more than all the other layers of a LeNet together.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
        ctx.mark_dirty(out)
        ctx.save_for_backward(weight)
        ctx.size, ctx.dtype, ctx.geometry = x.shape[2:], x.dtype, geometry
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        filters = weight.flatten(1).T.to(grad.dtype).expand(len(grad), -1, -1)
        patches = torch.bmm(filters, grad.flatten(2)).to(ctx.dtype)
        return grad, F.fold(patches, ctx.size, weight.shape[2:], *ctx.geometry), None, None


def _conv2d(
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
    thin = input.shape[1] <= _THIN and groups == 1 and not isinstance(padding, str)
    if not (thin and input.requires_grad):
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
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


_FASTER: dict[Any, Callable[..., Tensor]] = {
    F.conv2d: _conv2d,
    F.dropout: _dropout,
    F.max_pool2d: _max_pool2d,
    Tensor.view: _view,
}


class _Kernels(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FASTER.get(func, func)(*args, **(kwargs or {}))


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module may do more than its class says."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return any(hooks) or "forward" in vars(module)


def layers_of(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that `model` applies in turn: itself, unless it is a plain `nn.Sequential`."""
    if isinstance(model, Tuned):
        yield from layers_of(model.model)
    elif type(model) is nn.Sequential and not has_hooks(model):
        for layer in model:
            yield from layers_of(layer)
    else:
        yield model


class Tuned(nn.Module):
    """`model`, sharing its weights, on the faster kernels."""

    def __init__(self, model: nn.Module, *, bfloat16: bool = False) -> None:
        super().__init__()
        self.model, self.reduced, self.training = model, bfloat16, model.training
        self.layers = list(layers_of(model))
        # ReLU commutes with max-pooling, and after it has a quarter of the work.
        for i in range(len(self.layers) - 1):
            pair = self.layers[i : i + 2]
            if list(map(type, pair)) == [nn.ReLU, nn.MaxPool2d] and not any(map(has_hooks, pair)):
                self.layers[i : i + 2] = reversed(pair)

    def forward(self, x: Tensor) -> Tensor:
        dtype = x.dtype
        # Under an outer autocast, even a disabled one, cached weights would outlive each update.
        precision = torch.autocast("cpu", torch.bfloat16, self.reduced, cache_enabled=False)
        with precision, _Kernels():
            for layer in self.layers:
                x = layer(x)
        return x.to(dtype) if self.reduced else x


def tune(model: nn.Module, x: Tensor, *, training: bool = False) -> nn.Module:
    """The fastest form of `model` that agrees with it on the few inputs `x`; itself if none does.

    Only training may use bfloat16, so that it never decides a verdict.
    """
    if x.device.type != "cpu":
        return model
    # glibc returns freed activations to the system after each step, and then faults them back in,
    # unless it has seen a larger block freed. It adapts to blocks of up to 32 MiB.
    torch.empty(31 << 20, dtype=torch.uint8, device=x.device)
    candidates = [(Tuned(model), 1e-4)]
    if training and x.dtype == torch.float32 and has_fast_bfloat16(x.device):
        candidates.insert(0, (Tuned(model, bfloat16=True), 0.1))
    with mode(model, training=False):
        with torch.no_grad():
            expected = model(x.clone())
        for candidate, tolerance in candidates:
            # A model may do anything in `forward`; whatever it raises, the plain form still works.
            with suppress(Exception):
                leaf = x.detach().requires_grad_()
                out = candidate(leaf.clone())
                torch.autograd.grad(out.sum(), leaf)
                if (out - expected).abs().max() <= tolerance * expected.abs().max():
                    return candidate
    return model
