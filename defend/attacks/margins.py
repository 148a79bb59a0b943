"""Attack losses. Each is a difference of logits, so none saturates on a confident model."""

import math

import torch
from torch import Tensor, nn


def as_logits(out: Tensor) -> Tensor:
    """Outputs (N, K) as logits (N, classes), in float32 at least. One logit z becomes (0, z)."""
    out = out.to(torch.promote_types(out.dtype, torch.float32))
    return torch.cat([torch.zeros_like(out), out], 1) if out.shape[1] == 1 else out


def classify(model: nn.Module, x: Tensor) -> Tensor:
    """The model's logits, also where it squeezes away a lone class or a batch of one."""
    return as_logits(model(x).reshape(len(x), -1))


def logit_of(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None])[:, 0]


def rivals(logits: Tensor, y: Tensor) -> Tensor:
    """The logits with class `y` struck out."""
    return logits.scatter(1, y[:, None], -math.inf)


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The best other logit less the true one: positive where the model is wrong."""
    return rivals(logits, y).amax(1) - logit_of(logits, y)


def soft_margin(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy is softplus of this, so their gradients are parallel; this one never fades."""
    return rivals(logits, y).logsumexp(1) - logit_of(logits, y)


def pair_margin(logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
    return logit_of(logits, target) - logit_of(logits, y)
