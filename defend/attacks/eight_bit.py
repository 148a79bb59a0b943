"""Adversarial images that survive being saved as 8-bit files."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from defend.attacks.setting import attacking
from defend.data.tensors import as_inputs
from defend.errors import require
from defend.targets.adapter import Model
from defend.targets.target import attack_all
from defend.threats.box import UNIT
from defend.threats.norms import Linf
from defend.threats.rows import largest

_SLACK = 1e-3  # of one level, so that float32 rounding does not move a pixel that is on the grid


@dataclass(frozen=True)
class EightBit:
    """`pixels` (uint8), and whether each of `pixels / 255` is misclassified and within budget."""

    pixels: Tensor
    fooled: Tensor


def to_8bit(
    model: Model,
    x: Any,
    adversarial: Any,
    y: Any = None,
    eps: float | None = None,
) -> EightBit:
    """Round `adversarial` to 8 bits within `eps` of `x` in L∞, and ask the model again.

    Where the nearest levels undo the attack, the levels further from `x` are tried.
    """
    adversarial, budget = as_inputs(adversarial), 1.0 if eps is None else eps
    with attacking(model, x, y, UNIT) as s:
        s.box.check(adversarial)
        require(adversarial.shape == s.x.shape, "The adversarial images must have the shape of x.")
        (ball,), net = s.threat(Linf(budget)).members, s.target
        attacked = iter(adversarial.split(net.block_size))

        def rounded(x: Tensor, y: Tensor) -> list[Tensor]:
            levels, (low, high) = 255 * next(attacked).to(x), ball.enclosure(x)
            allowed = (255 * low - _SLACK).ceil(), (255 * high + _SLACK).floor()
            further = torch.where(
                levels > 255 * x, (levels - _SLACK).ceil(), (levels + _SLACK).floor()
            )
            pixels, further = levels.round().clamp(*allowed), further.clamp(*allowed)
            undone = ~net.wrong(pixels / 255, y)
            pixels[undone] = further[undone]
            within = largest(pixels / 255 - x) <= budget + 2 * _SLACK / 255
            return [pixels.to(torch.uint8), within & net.wrong(pixels / 255, y)]

        return EightBit(*attack_all(net, s.x, s.y, rounded))


class Quantised(nn.Module):
    """`model` on its input rounded to 8 bits. Gradients pass straight through the rounding."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model((255 * x.detach()).round() / 255 + (x - x.detach()))  # type: ignore[no-any-return]
