"""Devices, precision, and the state that must be handed back as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from defend.errors import DefendError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else CUDA when present."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DefendError(f"Device {name!r} cannot be used: {error}".splitlines()[0]) from error


def placement(model: nn.Module, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of the model's weights; those of `x` if it has none."""
    weights = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    first = next(weights, x)
    return first.device, first.dtype


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU with bfloat16 instructions. Without them it is emulated, slowly."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def mode(model: nn.Module, *, training: bool | None) -> Iterator[None]:
    """Put the model in one mode (None: as it is), then give each module its own mode back."""
    before = [(module, module.training) for module in model.modules()]
    try:
        if training is not None:
            model.train(training)
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller set; global generators restored after."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators that `isolated` restores, and no others."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """CUDA convolutions round float32 to ten bits by default, which must not decide a verdict."""
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn] if device.type == "cuda" else []
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def batch_size_for(model: nn.Module, x: Tensor) -> int:
    """As many inputs like `x` as keep their activations in a CPU's cache, or in 1 GB of a GPU."""
    sizes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.dim() and len(tensor) == len(x):
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(x.detach().requires_grad_().clone())
    budget, most = (16 << 20, 1024) if x.device.type == "cpu" else (1 << 30, 16384)
    return max(4, min(most, budget * len(x) // max(sum(sizes.values()), x.nbytes)))
