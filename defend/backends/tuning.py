"""Run any module on the faster kernels, without changing the module or what it computes."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from defend.backends import bulk
from defend.backends.kernels import Kernels
from defend.backends.modules import buffers_kept, has_hooks, is_stock, mode

Pick = Callable[[Any], Tensor]
_TOLERANCE, _BFLOAT16_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 0.1, 0.02
_LARGE_BATCH = 1 << 16


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that `model` applies in turn: itself, unless it is a plain sequence."""
    if type(model).forward is nn.Sequential.forward and not has_hooks(model):
        assert isinstance(model, nn.Sequential)
        for layer in model:
            yield from _layers(layer)
    else:
        yield model


class Tuned(nn.Module):
    """`model`, sharing its weights, on the faster kernels."""

    def __init__(
        self,
        model: nn.Module,
        *,
        bfloat16: bool = False,
        dropout: bool = True,
        in_bulk: bool = True,
    ) -> None:
        super().__init__()
        self.model, self.reduced, self.in_bulk = model, bfloat16, in_bulk
        layers = list(_layers(model))
        # ReLU commutes with max-pooling, and after it has a quarter of the work.
        for i in range(len(layers) - 1):
            pair = layers[i : i + 2]
            if list(map(type, pair)) == [nn.ReLU, nn.MaxPool2d] and not any(map(has_hooks, pair)):
                layers[i : i + 2] = reversed(pair)
        # Other code may run a dropout again in the backward pass, and must get the same mask.
        self.layers, self.dropout = layers, dropout and all(map(is_stock, layers))

    def forward(self, x: Any) -> Any:
        # Under an outer autocast, even a disabled one, cached weights would outlive each update.
        precision = torch.autocast("cpu", torch.bfloat16, self.reduced, cache_enabled=False)
        large = nullcontext() if self.in_bulk else bulk.avoided()
        with precision, large, Kernels(dropout=self.dropout):
            for layer in self.layers:
                x = layer(x)
        return x


def _trial(model: nn.Module, x: Tensor, pick: Pick) -> tuple[Tensor, Tensor]:
    """The outputs, and the gradient of a mix of them for the inputs and the weights."""
    leaf = x.detach().requires_grad_()
    wanted = [leaf, *(w for w in model.parameters() if w.requires_grad and model.training)]
    with torch.random.fork_rng([]), buffers_kept(model):
        out = pick(model(leaf.clone())).to(x.dtype).clamp_min(-1e4)  # a class may be masked out
        mix = (out * torch.arange(1, out.numel() + 1, device=x.device).view_as(out).sin()).sum()
        slopes = torch.autograd.grad(mix + 0 * leaf.sum(), wanted, materialize_grads=True)
    return out.detach(), torch.cat([slope.flatten() for slope in slopes])


def _near(found: Tensor, expected: Tensor, tolerance: float, scale: Tensor) -> bool:
    return bool((found - expected).abs().max() <= tolerance * scale.abs().max())


def _agrees(model: nn.Module, x: Tensor, pick: Pick, *, bfloat16: bool) -> bool:
    tuned = Tuned(model, bfloat16=bfloat16, dropout=False)
    tuned.training = model.training
    (out, slopes), (expected, true) = _trial(tuned, x, pick), _trial(model, x, pick)
    scale = expected.where(expected > -1e4, 0)
    if bfloat16:
        return _near(out, expected, _BFLOAT16_TOLERANCE, scale)
    same_slopes = (slopes - true).norm() <= _GRADIENT_TOLERANCE * true.norm()
    return _near(out, expected, _TOLERANCE, scale) and bool(same_slopes)


def _takes_bulk(model: nn.Module, x: Tensor, pick: Pick) -> bool:
    """A few inputs never go that way by themselves. The last may be real, and so have ties."""
    with suppress(Exception), bulk.as_for(_LARGE_BATCH):
        return _agrees(model, x[:-1], pick, bfloat16=False)
    return False


def fastest(
    model: nn.Module, x: Tensor, pick: Pick, *, training: bool, bfloat16: bool
) -> nn.Module:
    """The tuned form if its outputs and gradients are the model's, in each mode that it meets."""
    best = model
    # A model may do anything in `forward`; whatever it raises, the plain form still works.
    with suppress(Exception):
        if training and not _agrees(model, x, pick, bfloat16=False):
            return model
        in_bulk = _takes_bulk(model, x, pick)
        with mode(model, training=False):
            for reduced in (False, True) if bfloat16 else (False,):
                if not _agrees(model, x, pick, bfloat16=reduced):
                    break
                best = Tuned(model, bfloat16=reduced, in_bulk=in_bulk)
    return best


def precision_of(model: nn.Module, x: Tensor) -> str:
    """The number format in which `model`, tuned or not, works on `x`."""
    reduced = isinstance(model, Tuned) and model.reduced
    return str(torch.bfloat16 if reduced else x.dtype).removeprefix("torch.")
