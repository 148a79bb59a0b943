"""The balls of L∞, L2 and L1. Each projection and step is exact on the ball within the bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from defend.threats.names import SYMBOLS
from defend.threats.rows import extent, largest, per_image, plain, rescaled, uniform
from defend.threats.solvers import filled, grown, shrunk
from defend.threats.threat import Ball, Generator

_NEWTON_STEPS = 3  # enough for DeepFool, whose plane is itself only near the boundary
_WIDEST_PATCH = 0.25


def _toward_plane(ball: Ball, x: Tensor, w: Tensor, rise: Tensor) -> tuple[Tensor, ...]:
    """Each feature's direction, weight and room, and the rise, with `w` scaled to at most 1."""
    w, scale = rescaled(w)
    sign = w.sign().mul_(rise.sign()[:, None])
    need = (rise.abs() / scale).clamp(max=1e14)[:, None]
    return sign, w.abs_(), ball.box.room(x, sign).relu_(), need


def _side(ball: Ball, x: Tensor, power: int) -> float:
    width = extent(ball.box.width)[1]
    pixels = (ball.size / (width if width < math.inf else 1)) ** power
    return min(_WIDEST_PATCH, 1.5 * math.sqrt(pixels / x[0].numel()))


class Linf(Ball):
    """No feature changes by more than `eps`: one number, or one for each channel or feature.

    With several, `size` is the largest, and the other features count in proportion.
    """

    name, refine, is_box = "linf", 5, True
    symbol = SYMBOLS[name]
    plan, reach = "box", 1.0

    @property
    def spec(self) -> Any:
        return plain(self.eps)

    @property
    def _shares(self) -> Tensor | None:
        return self.eps / self.size if isinstance(self.eps, Tensor) and self.size else None

    def length(self, v: Tensor) -> Tensor:
        shares = self._shares
        return largest(v if shares is None else (v / shares).nan_to_num_(0.0))

    def _dual(self, rows: Tensor) -> Tensor:
        shares = self._shares
        return (rows if shares is None else rows * shares.flatten()).abs_().sum(1)

    def direction(self, gradient: Tensor) -> Tensor:
        shares = self._shares
        return gradient.sign() if shares is None else gradient.sign() * shares

    def steepest(self, gradient: Tensor, point: Tensor) -> Tensor:
        return self.direction(gradient)  # a feature at its bound takes nothing from the others

    def corners(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.enclosure(x)

    def from_enclosure(self, point: Tensor, x: Tensor) -> Tensor:
        return point

    def retract(self, point: Tensor, x: Tensor, radius: Tensor) -> Tensor:
        """Scaling the whole change down would waste the budget of every feature but the largest."""
        reach = radius[:, None] if (shares := self._shares) is None else radius[:, None] * shares
        return self.box.clip(point.clamp(x - reach, x + reach))

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        return self.box.clip(point.clamp(x - self.eps, x + self.eps))

    def sample(self, x: Tensor, generator: Generator = None) -> Tensor:
        return self.box.clip(x + self.eps * uniform(x, generator))

    def furthest(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.box.clip(x.add(self.direction(gradient), alpha=self.size))

    def shortest_step(self, x: Tensor, w: Tensor, rise: Tensor, *, exact: bool = False) -> Tensor:
        sign, weight, room, need = _toward_plane(self, x, w, rise)
        return grown(
            self.direction(weight), room, need, weight, None if exact else _NEWTON_STEPS
        ).mul_(sign)

    def trusted_step(self, step: int, features: int) -> float:
        return 0.15 * 1.5**step

    def patch_side(self, x: Tensor) -> float:
        return _WIDEST_PATCH


class L2(Ball):
    """The change has a Euclidean length of at most `eps`."""

    name, refine = "l2", 30
    symbol = SYMBOLS[name]
    plan, reach = "round", 2.0

    def length(self, v: Tensor) -> Tensor:
        return self._dual(v.flatten(1))

    def _dual(self, rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, dim=1)  # type: ignore[no-any-return]

    def direction(self, gradient: Tensor) -> Tensor:
        unit, _ = rescaled(gradient)
        return unit / per_image(self.length(unit).clamp_min(1e-12), unit)

    def _stretched(self, size: Tensor, limit: Tensor, length: float | Tensor) -> Tensor:
        """min(t · size, limit) of this length, or as long as it gets."""
        need = (length * size.new_ones(len(size), 1)).square_()
        return grown(rescaled(size)[0].square_(), limit.square(), need).sqrt_()

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        sign, size, room = self._parts(point - x, x)
        return self._moved(
            x, torch.minimum(self._stretched(size, room, self.size), size).mul_(sign)
        )

    def sample(self, x: Tensor, generator: Generator = None) -> Tensor:
        noise = torch.empty_like(x).normal_(generator=generator)
        radius = self.size * uniform(x.flatten(1)[:, 0], generator).abs() ** (1 / x[0].numel())
        return self.box.clip(x + self.steepest(noise, x) * per_image(radius, x))

    def _along(self, gradient: Tensor, point: Tensor, length: float | Tensor) -> Tensor:
        """What a feature cannot use, once it has met its bound, goes to the others."""
        sign, size, room = self._parts(gradient, point)
        return self._moved(point, self._stretched(size.mul_(room.sign()), room, length).mul_(sign))

    def furthest(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self._along(gradient, x, self.size)

    def step(self, point: Tensor, gradient: Tensor, size: float | Tensor, x: Tensor) -> Tensor:
        length = size.flatten(1) if isinstance(size, Tensor) else size
        return self.project(self._along(gradient, point, length), x)

    def shortest_step(self, x: Tensor, w: Tensor, rise: Tensor, *, exact: bool = False) -> Tensor:
        sign, weight, room, need = _toward_plane(self, x, w, rise)
        return grown(weight, room, need, weight, None if exact else _NEWTON_STEPS).mul_(sign)

    def trusted_step(self, step: int, features: int) -> float:
        return 0.03 * math.sqrt(features) * 1.3**step

    def patch_side(self, x: Tensor) -> float:
        return _side(self, x, 2)


class L1(Ball):
    """The changes to all features add up to at most `eps`."""

    name, refine = "l1", 30
    symbol = SYMBOLS[name]
    plan, reach, stride = "sparse", 4.0, 1.0

    def length(self, v: Tensor) -> Tensor:
        return v.flatten(1).abs().sum(1)

    def _dual(self, rows: Tensor) -> Tensor:
        return rows.abs().amax(1)

    def direction(self, gradient: Tensor) -> Tensor:
        """Spread over the steepest few features, since the steepest alone soon meets its bound."""
        unit, _ = rescaled(gradient)
        unit = unit.sign() * unit.abs() ** 3
        return unit / per_image(self.length(unit).clamp_min(1e-12), unit)

    def steepest(self, gradient: Tensor, point: Tensor) -> Tensor:
        """Equal steps on about as many features as the budget can move from bound to bound."""
        rows = self.box.usable(gradient, point).flatten(1)
        count = max(math.ceil(self.size / extent(self.box.width)[1]), rows.shape[1] // 200, 1)
        least = rows.abs().topk(min(count, rows.shape[1])).values[:, -1:]
        step = rows.sign().mul_(rows.abs() >= least)
        return (step / self.length(step).clamp_min(1)[:, None]).reshape(gradient.shape)

    def retract(self, point: Tensor, x: Tensor, radius: Tensor) -> Tensor:
        sign, size, room = self._parts(point - x, x)
        return self._moved(x, shrunk(size, room, radius[:, None]).mul_(sign))

    def project(self, point: Tensor, x: Tensor) -> Tensor:
        return self.retract(point, x, x.new_full((len(x),), self.size))

    def sample(self, x: Tensor, generator: Generator = None) -> Tensor:
        noise = torch.empty_like(x).normal_(generator=generator)
        return self.project(x + 8 * self.size * self.direction(self.box.usable(noise, x)), x)

    def furthest(self, gradient: Tensor, x: Tensor) -> Tensor:
        sign, size, room = self._parts(gradient, x)
        return self._moved(x, filled(size, room, x.new_full((len(x), 1), self.size)).mul_(sign))

    def shortest_step(self, x: Tensor, w: Tensor, rise: Tensor, *, exact: bool = False) -> Tensor:
        sign, weight, room, need = _toward_plane(self, x, w, rise)
        return filled(weight, room, need, weight).mul_(sign)

    def trusted_step(self, step: int, features: int) -> float:
        return 0.15 * math.sqrt(features) * 1.3**step

    def patch_side(self, x: Tensor) -> float:
        return _side(self, x, 1)
