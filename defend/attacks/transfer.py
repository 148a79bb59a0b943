"""Black-box transfer: examples that are made on one model and tried on another."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from defend.attacks.ascent import climb
from defend.targets.margins import soft_margin
from defend.targets.target import Target, attack_all, best_device, examine
from defend.threats.rows import per_image, rescaled
from defend.threats.threat import Ball, Threat

_STEPS = 10


def _with_momentum(target: Target, x: Tensor, y: Tensor, ball: Ball) -> Tensor:
    """MI-FGSM (Dong et al. 2018). It never stops early, since a bare mistake seldom transfers."""
    velocity = torch.zeros_like(x)

    def slope(point: Tensor) -> Tensor:
        unit, _ = rescaled(target.gradient(point, soft_margin, y)[1])
        return velocity.add_(unit / per_image(unit.abs().flatten(1).sum(1).clamp_min(1), x))

    return climb(slope, x, x, ball.fitted(x), [ball.stride * ball.size / 8] * _STEPS)


def transfer(
    models: Sequence[nn.Module],
    inputs: Sequence[Tensor],
    y: Tensor,
    threat: Threat,
    device: str | torch.device | None,
) -> Tensor:
    """(source, target, member, image): the target's verdict on the source's example.

    `inputs` holds the same images for each model, in the shape that it takes. A clean mistake
    counts as wrong.
    """

    def right(target: Target, x: Tensor) -> Tensor:
        return attack_all(target, x, y, lambda x, y: target.verdict(x, y)[:1])[0]

    def examples(target: Target, x: Tensor, ball: Ball) -> Tensor:
        return attack_all(target, x, y, lambda x, y: [_with_momentum(target, x, y, ball)])[0]

    with ExitStack() as held:
        pairs = [
            (
                held.enter_context(
                    examine(model, x, threat.box, device=best_device(device, x, model))
                ),
                x,
            )
            for model, x in zip(models, inputs, strict=True)
        ]
        clean, rows = [right(*pair) for pair in pairs], []
        for source in pairs:
            made = [examples(*source, ball) for ball in threat.members]
            rows.append(
                torch.stack(
                    [
                        torch.stack([right(target, e.view_as(x)) for e in made]) * (own > 0)
                        for (target, x), own in zip(pairs, clean, strict=True)
                    ]
                )
            )
        return torch.stack(rows)
