"""A stand-in gradient from another network: the user's, or one fitted to the model's outputs."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.backends.backend import Backend
from defend.targets import outputs
from defend.threats.box import Box
from defend.threats.rows import per_image, uniform

_STEPS, _PAIRS, _WIDTH = 300, 32, 256
_SLOPE_WEIGHT = 4  # of the error in a pair's difference, against that in its two values
_GRAIN = 3  # the side of the blots that images are changed by


class Surrogate(nn.Module):
    """The logits of `net`, with the gradient of `other`."""

    gives_logits = True

    def __init__(self, net: nn.Module, other: nn.Module) -> None:
        super().__init__()
        self.net, self.other = net, other

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            logits: Tensor = self.net(x.detach())
        if not x.requires_grad:
            return logits
        guess = self.other(x)
        return logits + (guess - guess.detach())  # type: ignore[no-any-return]


def _student(x: Tensor, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    channels, *sides = x.shape[1:]
    while len(sides) == 2 and min(sides) >= 12:
        wider = min(max(16, 2 * channels), 64)
        layers += [nn.Conv2d(channels, wider, 5, 2, 2, device=x.device), nn.SiLU()]
        channels, sides = wider, [(side + 1) // 2 for side in sides]
    hidden = nn.Linear(math.prod([channels, *sides]), _WIDTH, device=x.device)
    last = nn.Linear(_WIDTH, classes, device=x.device)
    return nn.Sequential(*layers, nn.Flatten(), hidden, nn.SiLU(), last).to(x.dtype)


class _Standardised(nn.Module):
    def __init__(self, net: nn.Module, mean: Tensor, spread: Tensor, gain: Tensor) -> None:
        super().__init__()
        self.net, self.mean, self.spread, self.gain = net, mean, spread, gain

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * self.net((x - self.mean) / self.spread)  # type: ignore[no-any-return]


def _blots(x: Tensor) -> Tensor:
    """Noise of ±1. In an image it comes in blots, which move a model more than single pixels do."""
    if x.dim() != 4:
        return uniform(x).sign()
    coarse = uniform(x[..., ::_GRAIN, ::_GRAIN].contiguous())
    return F.interpolate(coarse, x.shape[2:], mode="bilinear").sign()


def fitted(logits_of: Callable[[Tensor], Tensor], x: Tensor, box: Box) -> nn.Module:
    """A small network that has learnt the model's logits near the inputs `x`.

    Its examples are blends of two inputs, each moved a little one way and then the other. The
    difference within such a pair is what teaches it the gradient.
    """

    def centred(points: Tensor) -> Tensor:
        logits = logits_of(points)
        logits = logits.maximum(logits.where(logits > outputs.MASKED, math.inf).amin(1, True))
        return logits - logits.mean(1, keepdim=True)

    first = centred(x)
    spread = (x.std(0) if x.dim() == 2 and len(x) > 8 else x.std()).nan_to_num().clamp_min(1e-6)
    net = Backend(x.device).tuned(_student(x, first.shape[1]), x[:4], outputs.pick)
    student = _Standardised(net, x.mean(0), spread, first.std().clamp_min(1e-12))
    optimizer = torch.optim.Adam(student.parameters())
    for step in range(_STEPS):
        a, b = x[torch.randint(len(x), (2, _PAIRS), device=x.device)]
        blend, reach = (per_image(u, x) for u in uniform(x.new_empty(2, _PAIRS)).abs())
        centre, change = torch.lerp(a, b, blend), 1.5 * spread * reach * _blots(a)
        points = box.clip(torch.cat([centre + change, centre - change]))
        error = (student(points) - centred(points)) / student.gain
        slope_error = error[:_PAIRS] - error[_PAIRS:]
        (error.square().mean() + _SLOPE_WEIGHT * slope_error.square().mean()).backward()
        optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 20, 1 - step / _STEPS)
        optimizer.step()
        optimizer.zero_grad()
    return student.requires_grad_(False)
