"""How near to each image a mistake was seen. The worst-case curve is drawn from this."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from defend.attacks.deepfool import Status, deepfool_block
from defend.attacks.planes import Method
from defend.attacks.rows import Chosen
from defend.audit.cascade import Cascade
from defend.audit.plans import Stage
from defend.targets.target import Target
from defend.threats.threat import Ball

AUDIT_SLIDES = 8  # the curve rests on these distances, so each norm gets at least this many


class Radii:
    """The nearest mistake to each image of a block, in the norm of `ball`."""

    def __init__(self, target: Target, x: Tensor, y: Tensor, ball: Ball) -> None:
        self.target, self.x, self.y, self.ball = target, x, y, ball
        self.nearest = x.clone()
        self.radius = torch.full((len(x),), math.inf, dtype=torch.float64, device="cpu")

    def note(self, points: Tensor, mistakes: Tensor, within: float = math.inf) -> None:
        """`within` is a size that the points are known to obey, though rounding may say not."""
        known = self.ball.distance(points, self.x).where(mistakes, math.nan)
        distance = known.cpu().double().clamp(max=within)
        closer = distance < self.radius
        self.radius = torch.where(closer, distance, self.radius)
        Chosen(closer.to(self.x.device)).copy(self.nearest, points)

    def draw_in(self, cascade: Cascade) -> None:
        """The cascade's hits use its whole budget. Where they are news, bring them closer."""
        size, hits = cascade.ball.size, cascade.right <= 0.5
        rows = (hits.cpu() & (self.radius > size)).nonzero()[:, 0].to(self.x.device)
        self.note(cascade.worst, hits, size)
        if len(rows):
            method = Method(self.ball, max(self.ball.refine, AUDIT_SLIDES))
            found = deepfool_block(
                self.target, self.x[rows], self.y[rows], method, cascade.worst[rows]
            )
            fooled = torch.zeros_like(hits).index_put_((rows,), found.status == Status.FOOLED)
            self.note(self.x.index_put((rows,), found.adversarial), fooled)

    def trace(
        self,
        main: Cascade,
        sizes: list[float],
        stages: list[Stage],
        proved: Callable[[Ball], Tensor],
        generator: torch.Generator,
    ) -> None:
        """Run the whole cascade at further sizes, from the largest down.

        An image that broke nearer is not attacked again, and nor is one that stood a larger size.
        The others start from their nearest mistake, brought inside the budget.
        """
        stood = torch.zeros_like(main.skip)
        for size in sorted(sizes, reverse=True):
            stood |= (main.right > 0.5) & (size < self.ball.size)
            ball, broken = self.ball.resized(size), (self.radius <= size).to(stood.device)
            cascade = Cascade(self.target, self.x, self.y, ball, stood | broken | proved(ball))
            for points in (self.nearest, main.worst):
                cascade.offer("deepfool", points, ~broken)
            for stage in stages:
                cascade.run(stage, generator)
            cascade.conclude()
            self.draw_in(cascade)
            stood |= (self.radius > size).to(stood.device)

    def agreeing_with(self, cascade: Cascade) -> Tensor:
        """The radii, on the side of the budget that the cascade's own verdicts put them."""
        size, broken = cascade.ball.size, (cascade.right <= 0.5).cpu()
        beyond = self.radius.clamp(min=size * (1 + 1e-9) + 1e-30)
        return torch.where(broken, self.radius.clamp(max=size), beyond)
