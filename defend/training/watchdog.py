"""Looks at the model after each epoch for the ways in which adversarial training fails."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from defend.attacks.gradient import with_fgsm, with_pgd
from defend.backends.modules import mode
from defend.data.examples import Examples
from defend.data.held import Batch
from defend.errors import TrainingError
from defend.targets.target import attack_all, examine
from defend.threats.threat import Threat
from defend.training.history import Epoch

_PROBED = 500  # validation images that are attacked
_PROBE_STEPS = 10
_OVERFIT_GAP = 0.2
_FEWEST_STEPS, _GRACE_STEPS = 40, 2000


def probe(model: nn.Module, validation: Examples, threat: Threat) -> dict[str, float]:
    """Clean accuracy on all the validation data; FGSM and PGD accuracy on a part of it."""
    with examine(model, validation.sample, threat.box) as target:
        threat, generator = (
            threat.fitted(target.like(validation.sample)),
            target.backend.generator(0),
        )

        def right(x: Tensor, y: Tensor) -> list[Tensor]:
            return [target.right(x, y)]

        def attacked(x: Tensor, y: Tensor) -> list[Tensor]:
            many = with_pgd(target, x, y, threat, generator, _PROBE_STEPS)
            points = x, with_fgsm(target, x, y, threat), many
            return list(torch.stack([right(p, y)[0] for p in points]).cummin(0).values[1:])

        batches = validation.batches(target.block_size)
        clean = torch.cat([attack_all(target, x, y, right)[0] for x, y in batches])
        one_step, many = attack_all(target, *validation.take(_PROBED), attacked)
    found = {"clean_accuracy": clean, "fgsm_accuracy": one_step, "robust_accuracy": many}
    return {name: float(right.sum()) / len(right) for name, right in found.items()}


def check_health(
    model: nn.Module, loss: float, batch: Batch, epoch: int, epochs: int, steps: int
) -> None:
    """Stop if the loss is not finite, or if the model guesses one class for a whole mixed batch."""
    if not math.isfinite(loss) or not all(weight.isfinite().all() for weight in model.parameters()):
        raise TrainingError(
            f"The loss is not finite (NaN or infinite) in epoch {epoch}. Lower the learning rate, "
            "or bring ε in more slowly with `ramp`."
        )
    # Early on, a constant guess may be only a slow start from small weights.
    if epoch * steps < (_FEWEST_STEPS if epoch == epochs else _GRACE_STEPS):
        return
    x, y = batch
    y = y if y.dim() == 1 else y.argmax(1)
    with mode(model, training=False), torch.no_grad(), torch.random.fork_rng([]):
        guesses = model(x).argmax(1).unique()
    if len(guesses) == 1 and (y != int(guesses)).float().mean() > 0.25:
        raise TrainingError(
            f"Training collapsed to a constant guess in epoch {epoch}: the model calls everything "
            f"class {int(guesses)}. Bring ε in more slowly (set `ramp` to 0.5), lower the "
            "learning rate or ε, or use a wider model."
            + " It may also just need more epochs to get started."
            * (epoch * steps < _GRACE_STEPS)
        )


def overfit_epoch(epochs: Sequence[Epoch]) -> int | None:
    """The first epoch in which multi-step accuracy fell far from its best while FGSM's held."""
    best = 0.0
    for epoch in epochs:
        if epoch.robust_accuracy is not None and epoch.fgsm_accuracy is not None:
            if min(best, epoch.fgsm_accuracy) - epoch.robust_accuracy > _OVERFIT_GAP:
                return epoch.epoch
            best = max(best, epoch.robust_accuracy)
    return None
