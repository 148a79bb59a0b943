"""Several threats at once."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from defend.errors import require
from defend.threats.box import Bounds, Box
from defend.threats.rows import plain
from defend.threats.threat import Ball, Generator, Threat


def highest(points: Sequence[Tensor], scores: Sequence[Tensor]) -> Tensor:
    """For each row, the point that has the highest score."""
    rows = torch.arange(len(points[0]), device=points[0].device)
    return torch.stack(list(points))[torch.stack(list(scores)).argmax(0), rows]


def best_of(points: Sequence[Tensor], score: Callable[[Tensor], Tensor]) -> Tensor:
    """`highest`, without scoring a lone point."""
    return points[0] if len(points) == 1 else highest(points, [*map(score, points)])


class Union(Threat):
    """The attacker may choose any one of these threats for each input.

    Its `size` is 1, so a curve or a step size counts in multiples of every member's budget.
    """

    def __init__(self, *members: Threat) -> None:
        require(
            members and all(isinstance(member, Threat) for member in members),
            "A union takes threats, as in Union(Linf(0.3), L2(2.0)).",
        )
        self._whole = tuple(ball for member in members for ball in member.members)
        require(
            len({ball.name for ball in self._whole}) == len(self._whole),
            "A union takes each norm once.",
        )
        require(all(ball.size for ball in self._whole), "Each budget of a union must be above 0.")
        self.size, self.symbol = 1.0, " ∪ ".join(ball.symbol for ball in self._whole)

    def _each(self, change: Callable[[Ball], Ball], bounds: Box) -> Self:
        return self._with(_whole=tuple(map(change, self._whole)), bounds=bounds)

    @property
    def members(self) -> Sequence[Ball]:
        return [ball.scaled(self.size) for ball in self._whole]

    @property
    def spec(self) -> Any:
        return {ball.name: plain(ball.eps) for ball in self.members}

    def __repr__(self) -> str:
        return f"Union({', '.join(map(repr, self.members))})"

    def drawn(self) -> Self:
        return self._with(
            _whole=(self._whole[int(torch.randint(len(self._whole), (), device="cpu"))],)
        )

    def unit(self, member: Ball) -> float:
        return next(ball.size for ball in self._whole if ball.name == member.name)

    def scaled(self, factor: float) -> Self:
        return self.resized(self.size * factor)

    def resized(self, size: float) -> Self:
        return self._with(size=size)

    def within(self, bounds: Bounds) -> Self:
        return self._each(lambda ball: ball.within(bounds), Box.of(bounds))

    def fitted(self, x: Tensor) -> Self:
        return self._each(lambda ball: ball.fitted(x), self.box.fitted(x))

    def distance(self, point: Tensor, x: Tensor) -> Tensor:
        return torch.stack([ball.distance(point, x) / ball.size for ball in self._whole]).amin(0)

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        points = [ball.project(point, x) for ball in self.members]
        return best_of(points, lambda near: -(near - point).flatten(1).norm(dim=1))

    def sample(self, x: Tensor, generator: Generator = None) -> Tensor:
        points = [ball.sample(x, generator) for ball in self.members]
        return best_of(points, lambda _: x.new_empty(len(x)).uniform_(generator=generator))
