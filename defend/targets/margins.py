"""Attack losses. Each is a difference of logits, so none saturates on a confident model."""

import math

from torch import Tensor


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
