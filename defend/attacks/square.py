"""A gradient-free search on the model's outputs alone (after Andriushchenko et al. 2020)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from defend.attacks.rows import Search
from defend.targets.margins import margin
from defend.targets.target import Target
from defend.threats.threat import Ball


@dataclass
class _Walk(Search):
    low: Tensor
    high: Tensor
    lead: Tensor
    odds: Tensor


def _as_images(x: Tensor) -> Tensor:
    """(N, C, H, W); a feature vector becomes one row of pixels."""
    return x.flatten(3) if x.dim() >= 4 else x.reshape(len(x), 1, -1, x.shape[-1])


def _odds(images: Tensor) -> Tensor:
    """Where to centre a patch, as cumulative odds: mostly on edges, where a decision is made."""
    contrast = (F.max_pool2d(images, 3, 1, 1) + F.max_pool2d(-images, 3, 1, 1)).mean(1).flatten(1)
    odds = (contrast + 0.15 * contrast.mean(1, keepdim=True) + 1e-12).cumsum(1)
    return odds / odds[:, -1:]


def _proposal(s: _Walk, share: float, generator: torch.Generator) -> Tensor:
    """`point` with one random rectangle, of up to `share` of each side, moved across the box."""
    n, channels, height, width = s.point.shape
    draws = torch.rand(
        n, 5 + channels, generator=generator, device=s.point.device, dtype=s.odds.dtype
    )
    centre = torch.searchsorted(s.odds, draws[:, :1].contiguous())
    # Both sides at once: each small operation costs as much as a small model's layer.
    middle = torch.cat([centre // width, centre % width], 1)
    longest = draws.new_tensor([max(2, share * height), max(2, share * width)])
    extent = (draws[:, 1:3] * longest).floor_().add_(1)
    first = (draws[:, 3:5] * extent).floor_().neg_().add_(middle)
    offset = torch.arange(max(height, width), device=centre.device) - first[..., None]
    inside = (offset >= 0) & (offset < extent[..., None])
    patch = inside[:, None, 0, :height, None] & inside[:, None, 1, None, :width]
    # Each channel picks a side at random, but the first leaves its own, so no query is wasted.
    point, low, high = (t.flatten(1).gather(1, centre) for t in (s.point, s.low, s.high))
    up = torch.cat([2 * point < low + high, draws[:, 6:] < 0.5], 1)
    return torch.where(patch, torch.where(up[..., None, None], s.high, s.low), s.point)


def square(
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    start: Tensor,
    queries: int,
    generator: torch.Generator,
) -> Tensor:
    """Keep each random change that does not lower the margin."""
    best, lead = _as_images(start).clone(), margin(target.logits(start), y)
    rows, images = torch.arange(len(x), device=x.device), _as_images(x)
    low, high = map(_as_images, ball.enclosure(x))
    s, side = _Walk(rows, x, y, best.clone(), low, high, lead, _odds(images)), ball.patch_side(x)
    for query in range(queries):
        painted = _proposal(s, side * (1 - query / queries) ** 2, generator)
        proposal = ball.from_enclosure(painted.reshape(s.x.shape), s.x)
        logits = target.logits(proposal)
        now = margin(logits, s.y)
        better = (now >= s.lead).nonzero()[:, 0]
        s.point[better], s.lead[better] = _as_images(proposal)[better], now[better]
        last = query == queries - 1
        # Most queries break nothing, and the sign alone shows that.
        if (last or now.max() > 0) and (done := target.decided(now, logits) | last).any():
            best[s.index[done]] = s.point[done]
            s = s.keep(~done)
            if len(s) == 0:
                break
    return best.reshape(x.shape)
