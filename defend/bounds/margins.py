"""The worst that a model can do on a whole box of inputs, and certificates from that."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.backends.precision import full_precision
from defend.backends.tuning import Tuned
from defend.bounds.interval import Interval, NoRule
from defend.bounds.rules import Squashed
from defend.targets import outputs
from defend.targets.adapter import Adapted
from defend.targets.margins import logit_of, rivals
from defend.targets.straight_through import StraightThrough
from defend.targets.target import Target
from defend.threats.threat import Threat

_ROUNDINGS = 4  # the lead that a certificate needs, in units of the model's rounding error


def _output(model: nn.Module, low: Tensor, high: Tensor) -> tuple[Interval, bool]:
    """Bounds on the model's class scores, and whether those are probabilities."""
    probabilities = False
    # Not in bfloat16 or TF32: a network can learn to lean on the rounding, and fail in float32.
    while isinstance(model, Adapted | Tuned | StraightThrough):
        probabilities |= isinstance(model, Adapted) and model.habits.probabilities
        model = model.model
    try:
        with full_precision():
            out = outputs.pick(model(Interval(low, high)))
    except NoRule, torch.OutOfMemoryError:
        raise
    except Exception as error:  # code that needs a real tensor, such as NumPy
        raise NoRule(f"A step that needs a real tensor ({error})".splitlines()[0]) from error
    if not isinstance(out, Interval):
        raise NoRule("An output that does not follow from the input by torch operations")
    _ = out.ends  # refuses an output that was changed through a view
    return (out.before, False) if isinstance(out, Squashed) else (out, probabilities)


def _through_last_layer(x: Interval, weight: Tensor, bias: Tensor | None, y: Tensor) -> Tensor:
    """Bounding the differences of the logits directly is tighter than bounding each."""
    centre, radius = x.middle
    logits = outputs.with_both_classes(F.linear(centre, weight, bias))
    rows = outputs.with_both_classes(weight.T).T.contiguous()
    if len(rows) < len(y):  # fewer differences for each pair of classes than for each image
        spreads = F.linear(radius, (rows - rows[:, None]).abs().flatten(0, 1))
        spread = spreads.view(len(y), len(rows), -1)[torch.arange(len(y), device=y.device), y]
    else:
        spread = torch.bmm((rows - rows[y, None]).abs(), radius[..., None])[..., 0]
    return logits - logit_of(logits, y)[:, None] + spread


def worst_logits(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """An upper bound on z_k − z_y under the threat, for each class k: (N, classes).

    While gradients are on, as in training, dropout is left out and batch norm in training mode
    uses the statistics of the boxes' centres.
    """
    if (corners := threat.corners(x)) is None:
        raise NoRule(f"The {threat.symbol} threat")
    out, probabilities = _output(model, *corners)
    if out.affine and not probabilities:
        return _through_last_layer(*out.affine, y)
    ends = (outputs.as_rows(end, x) for end in out.ends)
    low, high = (
        outputs.as_logits(end.clamp(0, 1) if probabilities else end, probabilities=probabilities)
        for end in ends
    )
    # With one probability p, the first column is log(1 − p), which falls as p rises.
    low, high = low.minimum(high), low.maximum(high)
    return (high - logit_of(low, y)[:, None]).scatter(1, y[:, None], 0)


def _worst(target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    net, x = Adapted(target.model, target.habits), x.to(target.model_dtype)
    count, fewest = len(x), target.habits.fewest
    rows = torch.arange(max(count, fewest), device=x.device) % count
    with torch.no_grad():
        return worst_logits(net, x[rows], y[rows], threat.fitted(x))[:count]


def obstacle(target: Target, x: Tensor, threat: Threat) -> str | None:
    """Why no image can be certified, if none can. `x` holds a few inputs."""
    if target.randomised:
        return "The model is randomised"
    if torch.finfo(target.model_dtype).bits < 32:
        return "Half precision rounds too coarsely for a proof"
    x = x[: target.habits.most]
    logits = target.exact(x)
    y = logits.argmax(1)
    try:
        found = _worst(target, x, y, threat.scaled(0))
    except NoRule as error:
        return str(error)
    # Code that asks what its input is could take another path for an interval.
    gap = (logits - logit_of(logits, y)[:, None]).clamp_min(outputs.MASKED) - found
    if (gap.where(found > outputs.MASKED, 0).abs().amax(1) > 8 * target.tolerance(logits)).any():
        return "The model computes something else when it is given intervals"
    return None


def certified(target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Where interval bounds keep class `y` ahead, by more than rounding, under the threat."""
    # The bound on the last layer holds classes × features numbers for each image.
    size = target.habits.most or max(1, min(target.batch_size, 4096 // target.classes))
    verdicts = []
    for images, labels in zip(x.split(size), y.split(size), strict=True):
        worst = _worst(target, images, labels, threat)
        verdicts.append(rivals(worst, labels).amax(1) < -_ROUNDINGS * target.tolerance(worst))
    return torch.cat(verdicts)
