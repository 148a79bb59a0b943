"""The paper's further figures. Each gives a value for every image that it counts."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import defend
from defend.papers.goodfellow.models import rbf_error

EPS, _RUBBISH, _BATCH = 0.25, 10_000, 500
Loss = Callable[[Tensor, Tensor], Tensor]


def outputs(model: nn.Module, x: Tensor) -> Tensor:
    device = next(model.parameters()).device
    with torch.no_grad():
        return torch.cat([model(batch.to(device)).cpu() for batch in x.split(_BATCH)])


def _cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits, y, reduction="none")


def attacked(model: nn.Module, x: Tensor, y: Tensor, loss: Loss = _cross_entropy) -> Tensor:
    """FGSM as the paper has it: on the model's own float32 loss, and not clipped."""
    device, signs = next(model.parameters()).device, []
    for images, labels in zip(x.split(_BATCH), y.split(_BATCH), strict=True):
        leaf = images.to(device, copy=True).requires_grad_()
        signs.append(
            torch.autograd.grad(loss(model(leaf), labels.to(device)).sum(), leaf)[0].sign()
        )
    return x + EPS * torch.cat(signs).cpu()


def _guesses(model: nn.Module, x: Tensor) -> Tensor:
    return outputs(model, x).argmax(1)


def training_error(s: defend.Subject) -> Tensor:
    assert s.training is not None
    x, y = s.training
    return _guesses(s.model, x) != y


def rbf(
    s: defend.Subject, *, figure: Literal["error", "confidence on mistakes", "clean confidence"]
) -> Tensor:
    """The RBF network's confidence is its highest p, and these need not add up to 1."""
    x = s.x if figure == "clean confidence" else attacked(s.model, s.x, s.y, rbf_error)
    log_p, guesses = outputs(s.model, x).max(1)
    wrong = guesses != s.y
    return {"error": wrong, "confidence on mistakes": log_p[wrong].exp()}.get(figure, log_p.exp())


def agreement(s: defend.Subject, *, both_wrong: bool = False) -> Tensor:
    """On the source's adversarial mistakes: whether the model names the same class.

    With a further model under `also`, it is compared with that one in place of the source.
    """
    x = attacked(s.source, s.x, s.y)
    own, source = _guesses(s.model, x), _guesses(s.source, x)
    other = next((_guesses(model, x) for model in s.also.values()), source)
    counted = (source != s.y) & ((own != s.y) | (not both_wrong))
    return (own == other)[counted]


def error_on_one_members_examples(s: defend.Subject) -> Tensor:
    ensemble: Any = s.model
    return _guesses(ensemble, attacked(ensemble.members[0], s.x, s.y)) != s.y


def rubbish(
    s: defend.Subject,
    *,
    probabilities: Literal["softmax", "sigmoid", "exp"] = "softmax",
    figure: Literal["error", "confidence"] = "error",
) -> Tensor:
    """On inputs from N(0, I), giving any class a probability above 0.5 is an error."""
    x = torch.randn(_RUBBISH, *s.x.shape[1:], generator=torch.Generator().manual_seed(0))
    scores = outputs(s.model, x)
    each = {"softmax": scores.softmax(1), "sigmoid": scores.sigmoid(), "exp": scores.exp()}
    highest = each[probabilities].amax(1)
    return highest > 0.5 if figure == "error" else highest[highest > 0.5]
