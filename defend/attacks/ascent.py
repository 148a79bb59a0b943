"""Projected gradient ascent, in any threat: for a fixed number of steps, or until it succeeds."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from defend.attacks.rows import Chosen, Search
from defend.targets.margins import margin, pair_margin, soft_margin
from defend.targets.target import Target
from defend.threats.rows import per_image
from defend.threats.threat import Ball

Score = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the logits, the labels and the goals
# The size of each image's step, from the step's number, the last sizes and whose loss rose.
Pace = Callable[[int, Tensor, Tensor], Tensor]
_WIDE_SHARE = 0.6  # of a narrowing search's steps


def climb(
    slope: Callable[[Tensor], Tensor], start: Tensor, x: Tensor, ball: Ball, sizes: Iterable[float]
) -> Tensor:
    """One step of each size along `slope(point)`. It never stops early, and reads nothing back."""
    point = start
    for size in sizes:
        point = ball.step(point, slope(point), size, x)
    return point


@dataclass(frozen=True)
class Aim:
    """A search climbs `loss`, and has succeeded where `lead` is above zero."""

    loss: Score
    lead: Score


ANY_MISTAKE = Aim(lambda z, y, _: soft_margin(z, y), lambda z, y, _: margin(z, y))
MISTAKE_BY_GOAL = Aim(pair_margin, ANY_MISTAKE.lead)
GOAL = Aim(lambda z, _, goal: -soft_margin(z, goal), lambda z, _, goal: -margin(z, goal))


@dataclass
class _Climbers(Search):
    goal: Tensor
    size: Tensor
    loss: Tensor


def search(
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    start: Tensor,
    passes: int,
    pace: Pace,
    aim: Aim = ANY_MISTAKE,
    goal: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The point of highest lead that each image reached, and that lead: infinite on success."""
    best, lead = start.clone(), x.new_full((len(x),), -math.inf)
    rows, goal = torch.arange(len(x), device=x.device), y if goal is None else goal
    s = _Climbers(rows, x, y, start, goal, torch.full_like(lead, math.inf), lead.clone())
    for step in range(passes):
        if last := step == passes - 1:
            logits = target.logits(s.point)
        else:
            logits, gradient = target.gradient(s.point, aim.loss, s.y, s.goal)
        now, loss = aim.lead(logits, s.y, s.goal), aim.loss(logits, s.y, s.goal)
        now = now.masked_fill(target.decided(now, logits), math.inf)
        if closer := Chosen(now > lead[s.index]):
            closer.copy(best, s.point, s.index)
            closer.copy(lead, now, s.index)
        if last:
            break
        s.size, s.loss = pace(step, s.size, loss > s.loss), loss
        s.point = ball.step(s.point, gradient, per_image(s.size, x), s.x)
        if target.backend.looks_after(step) and not (s := s.keep(lead[s.index] < math.inf)):
            break
    return best, lead


def scheduled(sizes: list[float]) -> Pace:
    return lambda step, last, _: torch.full_like(last, sizes[step])


def adaptive(ball: Ball, passes: int) -> Pace:
    """As in Croce and Hein's APGD, the first step crosses the whole ball, and an image's steps
    shrink when its loss stops rising. They also fall to zero, so that a short run settles.
    """

    def pace(step: int, last: Tensor, rose: Tensor) -> Tensor:
        ceiling = ball.stride * ball.size * (1 - step / passes) ** 2
        return torch.where(rose, last, last * 0.1 ** (4 / passes)).clamp_(max=ceiling)

    return pace


def narrowing(
    target: Target,
    x: Tensor,
    y: Tensor,
    ball: Ball,
    start: Tensor,
    steps: int,
    aim: Aim = ANY_MISTAKE,
    goal: Tensor | None = None,
    reach: float | None = None,
    fade: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`search`, after a climb in a ball that shrinks from `reach` times `ball` down to `ball`.

    Where features share a budget, those that matter stand out sooner with more of it (Croce and
    Hein 2021). Where they do not, the search begins at once, and settles for longer.

    A model that thresholds its input is flat at black and at white, so its gradient hides what a
    large change there would do. With `fade`, the climb takes the gradient on a copy of the point
    that has lost that share of its contrast, and gives the contrast back step by step.
    """

    def slope(faded: float, point: Tensor) -> Tensor:
        if faded:
            point = ball.box.clip(point.lerp(grey, faded))
        return target.gradient(point, aim.loss, y, y if goal is None else goal)[1]

    grey = per_image(torch.add(*x.flatten(1).aminmax(dim=1)) / 2, x)
    reach = reach or ball.reach
    wide, decay = (int(_WIDE_SHARE * steps), 1) if reach > 1 else (0, 2)
    sizes, point = [ball.size * (1 - step / steps) ** decay for step in range(steps)], start
    for step in range(wide):
        factor, faded = reach ** (1 - (step + 1) / wide), fade * math.sqrt(1 - step / wide)
        point = climb(partial(slope, faded), point, x, ball.scaled(factor), [factor * sizes[step]])
    return search(target, x, y, ball, point, steps - wide + 1, scheduled(sizes[wide:]), aim, goal)
