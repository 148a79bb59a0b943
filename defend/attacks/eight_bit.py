"""Adversarial images that survive being saved as 8-bit files."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from defend.attacks.classifier import attack_all, examine
from defend.attacks.geometry import UNIT, box, check_eps, length
from defend.backends.checks import check_inputs
from defend.errors import require

_SLACK = 1e-3  # of one level, so that float32 rounding does not move a pixel that is on the grid


@dataclass(frozen=True)
class EightBit:
    """`pixels` (uint8), and whether each of `pixels / 255` is misclassified and within budget."""

    pixels: Tensor
    fooled: Tensor


def to_8bit(
    model: nn.Module,
    x: Tensor,
    adversarial: Tensor,
    y: Tensor | None = None,
    eps: float | None = None,
) -> EightBit:
    """Round `adversarial` to 8 bits within `eps` of `x` in L∞, and ask the model again.

    Where the nearest levels undo the attack, the levels further from `x` are tried.
    """
    check_inputs(adversarial, UNIT)
    require(adversarial.shape == x.shape, "The adversarial images must have the shape of x.")
    budget = 1.0 if eps is None else eps
    check_eps(budget, UNIT)
    with examine(model, x, UNIT) as net:
        attacked = iter(adversarial.detach().split(net.block_size))

        def rounded(x: Tensor, y: Tensor) -> list[Tensor]:
            levels, (low, high) = 255 * next(attacked).to(x), box(x, budget, UNIT)
            allowed = (255 * low - _SLACK).ceil(), (255 * high + _SLACK).floor()
            further = torch.where(
                levels > 255 * x, (levels - _SLACK).ceil(), (levels + _SLACK).floor()
            )
            pixels, further = levels.round().clamp(*allowed), further.clamp(*allowed)
            undone = ~net.wrong(pixels / 255, y)
            pixels[undone] = further[undone]
            within = length(pixels / 255 - x, math.inf) <= budget + 2 * _SLACK / 255
            return [pixels.to(torch.uint8), within & net.wrong(pixels / 255, y)]

        return EightBit(*attack_all(net, x, y, rounded))


class Quantised(nn.Module):
    """`model` on its input rounded to 8 bits. Gradients pass straight through the rounding."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model((255 * x.detach()).round() / 255 + (x - x.detach()))  # type: ignore[no-any-return]
