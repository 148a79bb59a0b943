"""Borrowing a user's module, and handing it back as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn


def placement(model: nn.Module, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of the model's weights; those of `x` if it has none."""
    weights = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    first = next(weights, x)
    return first.device, first.dtype


def _switch(module: nn.Module, training: bool) -> None:
    try:
        module.train(training)
    except NotImplementedError:  # an exported module has one mode
        for child in module.children():
            _switch(child, training)
        module.training = training


@contextmanager
def mode(model: nn.Module, *, training: bool | None) -> Iterator[None]:
    """Put the model in one mode (None: as it is), then give each module its own mode back."""
    before = [(m, m.training) for m in model.modules()]
    try:
        if training is not None:
            _switch(model, training)
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def _frozen(module: nn.Module, in_training: bool) -> Iterator[nn.Module]:
    """The parts in eval mode that have no weights to learn, or are single layers set apart."""
    trainable = [weight.requires_grad for weight in module.parameters()]
    fixed, layer = trainable and not any(trainable), not any(module.children())
    training = module.training
    if not training and (fixed or (layer and in_training)):
        yield module
    else:
        for child in module.children():
            yield from _frozen(child, training)


@contextmanager
def learning(model: nn.Module) -> Iterator[None]:
    """Training mode, except for the parts that the user has frozen in eval mode."""
    frozen = list(_frozen(model, False))
    with mode(model, training=True):
        for part in frozen:
            _switch(part, False)
        yield


@contextmanager
def lent(model: nn.Module, x: Tensor, device: torch.device, *, widen: bool) -> Iterator[None]:
    """The model on `device`, and if it is to `widen` in float32 at least; then back as it was."""
    home, dtype = placement(model, x)
    working = torch.promote_types(dtype, torch.float32) if widen else dtype
    if (device, working) == (home, dtype):
        yield
        return
    try:
        model.to(device, None if working == dtype else working)
        yield
    finally:
        model.to(home, None if working == dtype else dtype)


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what trial passes in training mode do to running statistics."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, values in before:
            buffer.detach().copy_(values)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module may do more than its class says. Torch has no public test."""
    everywhere = nn.modules.module
    own = [module._forward_hooks, module._forward_pre_hooks]
    own += [module._backward_hooks, module._backward_pre_hooks]
    shared = everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks
    return any(own) or any(shared) or "forward" in vars(module)


def is_stock(model: nn.Module) -> bool:
    """Whether it is made only of torch's layers and ours."""
    homes = (type(module).__module__ for module in model.modules())
    return all(home.startswith(("torch.nn.modules.", "defend.models.")) for home in homes)
