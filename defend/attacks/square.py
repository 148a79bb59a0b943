"""A gradient-free search on the model's outputs alone (after Andriushchenko et al. 2020)."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from defend.attacks.rows import Chosen, Search
from defend.targets.margins import margin
from defend.targets.target import Target
from defend.threats.threat import Ball

_MOST_PROPOSALS = 96
_PROPOSAL_WORTH = 1 / 2  # of one among many at once, in queries that are made one after another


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


def _proposals(s: _Walk, share: float, count: int, generator: torch.Generator) -> Tensor:
    """(N, count, C, H, W): `point` with a random rectangle moved across the box.

    Each side of the rectangle is up to `share` of the image's.
    """
    n, channels, height, width = s.point.shape
    draws = s.odds.new_empty(n, count, 5 + channels).uniform_(generator=generator)
    centre = torch.searchsorted(s.odds, draws[..., 0].contiguous())
    # Both sides at once: each small operation costs as much as a small model's layer.
    middle = torch.stack([centre // width, centre % width], 2)
    longest = [draws[..., i] * max(2, share * side) for i, side in ((1, height), (2, width))]
    extent = torch.stack(longest, 2).floor_().add_(1)
    first = (draws[..., 3:5] * extent).floor_().neg_().add_(middle)
    offset = torch.arange(max(height, width), device=centre.device) - first[..., None]
    inside = (offset >= 0) & (offset < extent[..., None])
    patch = inside[:, :, None, 0, :height, None] & inside[:, :, None, 1, None, :width]
    # Each channel picks a side at random, but the first leaves its own, so no query is wasted.
    point, low, high = (t.flatten(1).gather(1, centre) for t in (s.point, s.low, s.high))
    up = torch.cat([(2 * point < low + high)[..., None], draws[..., 6:] < 0.5], 2)
    paint = torch.where(up[..., None, None], s.high[:, None], s.low[:, None])
    return torch.where(patch, paint, s.point[:, None])


def _best_proposal(
    target: Target, s: _Walk, ball: Ball, painted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each image, the proposal with the highest margin; its logits, and that margin."""
    count = painted.shape[1]
    x, y = (s.x, s.y) if count == 1 else (_repeated(t, count) for t in (s.x, s.y))
    proposals = ball.from_enclosure(painted.reshape(x.shape), x)
    logits = target.logits(proposals)
    found = proposals, logits, margin(logits, y)
    if count == 1:
        return found
    rows = found[2].view(-1, count).argmax(1) + torch.arange(0, len(x), count, device=x.device)
    return found[0][rows], found[1][rows], found[2][rows]


def _repeated(rows: Tensor, count: int) -> Tensor:
    return rows[:, None].expand(-1, count, *rows.shape[1:]).flatten(0, 1)


def square(
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    start: Tensor,
    queries: int,
    generator: torch.Generator,
) -> Tensor:
    """Keep each random change that does not lower the margin.

    An accelerator tries many changes at once, keeps the best, and so needs fewer steps.
    """
    best, lead = _as_images(start).clone(), margin(target.logits(start), y)
    rows, images = torch.arange(len(x), device=x.device), _as_images(x)
    low, high = map(_as_images, ball.enclosure(x))
    s, side = _Walk(rows, x, y, best.clone(), low, high, lead, _odds(images)), ball.patch_side(x)
    count = target.backend.copies(x, _MOST_PROPOSALS)
    for step in range(steps := math.ceil(queries / max(1, count * _PROPOSAL_WORTH))):
        painted = _proposals(s, side * (1 - step / steps) ** 2, count, generator)
        proposal, logits, now = _best_proposal(target, s, ball, painted)
        if better := Chosen(now >= s.lead):
            better.copy(s.point, _as_images(proposal))
            better.copy(s.lead, now)
            # Most changes break nothing, and the sign alone shows that.
            if not target.backend.surely(now <= 0):
                s.lead.masked_fill_(target.decided(now, logits), math.inf)
        if target.backend.looks_after(step) and s.lead.max() == math.inf:
            best[s.index] = s.point
            if not (s := s.keep(s.lead < math.inf)):
                break
    best[s.index] = s.point
    return best.reshape(x.shape)
