"""Every measurement on one block of audited images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from defend.attacks.deepfool import Found, Status, deepfool_block
from defend.attacks.planes import Method
from defend.attacks.rows import Rows
from defend.audit.cascade import Cascade
from defend.audit.distances import Distances
from defend.audit.own_attacks import OwnAttack, points_of
from defend.audit.plans import Stage
from defend.audit.radii import Radii
from defend.audit.report import Example
from defend.audit.sweep import Verdicts, sweep
from defend.bounds.margins import certified
from defend.targets.margins import margin
from defend.targets.target import Target
from defend.threats.threat import Ball, Threat
from defend.threats.union import best_of

_EXAMPLES = 5


@dataclass(frozen=True)
class Plan:
    """What is measured. Sizes are in the units of the threat's own."""

    threat: Threat
    sizes: list[float]  # of the FGSM sweep; the threat's own is among them
    traced: list[float]  # further sizes that get the whole cascade
    stages: list[list[Stage]]  # for each member of the threat
    distances: Mapping[str, Method]
    certify: bool
    reported: Mapping[str, Method]  # distances to report in place of those, if any
    attacks: Mapping[str, OwnAttack] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """How often `measure` reports progress on one block."""
        return len(self.distances) + sum(map(len, self.stages))


@dataclass
class Outcomes(Rows):
    clean: Tensor
    fgsm: Tensor
    robust: Tensor
    members: Tensor  # (N, members)
    attacks: Tensor  # (N, the user's attacks)
    radius: Tensor
    safe: Tensor


@dataclass(frozen=True)
class Measured:
    verdicts: Verdicts
    distances: dict[str, Distances]
    outcomes: Outcomes
    broken_by: list[str | None]
    examples: list[Example]

    def room_for(self, count: int) -> "Measured":
        """Results kept block by block would pin the freed heap between them, and memory grow."""
        distances = {name: found.room_for(count) for name, found in self.distances.items()}
        verdicts, outcomes = self.verdicts.room_for(count), self.outcomes.room_for(count)
        return Measured(verdicts, distances, outcomes, [None] * count, self.examples)

    def put(self, rows: slice, part: "Measured") -> None:
        self.verdicts.put(rows, part.verdicts)
        self.outcomes.put(rows, part.outcomes)
        self.broken_by[rows] = part.broken_by
        for name, found in self.distances.items():
            found.put(rows, part.distances[name])


class _Block:
    def __init__(self, target: Target, x: Tensor, y: Tensor, plan: Plan) -> None:
        self.target, self.x, self.y, self.plan = target, x, y, plan
        self.verdicts, self.gradient = sweep(target, x, y, plan.threat, plan.sizes)

    def proved(self, threat: Threat) -> Tensor:
        if not self.plan.certify:
            return torch.zeros_like(self.y, dtype=torch.bool)
        return certified(self.target, self.x, self.y, threat)

    def fgsm(self, size: float, rows: Tensor | slice = slice(None)) -> Tensor:
        """Under a union, on the member that does most harm."""
        x, y, gradient = self.x[rows], self.y[rows], self.gradient[rows]
        points = [ball.furthest(gradient, x) for ball in self.plan.threat.resized(size).members]
        return best_of(points, lambda point: margin(self.target.logits(point), y))

    def begun(self, member: int, found: Sequence[Found]) -> tuple[Cascade, Radii]:
        """The evidence under one member of the threat from FGSM and DeepFool."""
        threat = self.plan.threat
        ball = threat.members[member]
        cascade = Cascade(self.target, self.x, self.y, ball, self.proved(ball))
        radii = Radii(self.target, self.x, self.y, ball)
        for size, right in zip(self.plan.sizes, self.verdicts.attacked[:, member].T, strict=True):
            smaller: Ball = ball.resized(size * threat.unit(ball))
            points, hit = smaller.furthest(self.gradient, self.x), right <= 0.5
            radii.note(points, hit, smaller.size)
            if 0 < size <= threat.size:
                cascade.offer("fgsm", points, hit | (size == threat.size))
        for each in found:
            radii.note(each.adversarial, each.status != Status.NOT_FOOLED)
            cascade.offer("deepfool", each.adversarial)
        return cascade, radii

    def shown(
        self, attack: str, size: float, right: Tensor, points: Callable[[Tensor], Tensor]
    ) -> list[Example]:
        """Images that the attack broke first, then ones that it did not, then clean mistakes."""
        rank = torch.where(self.verdicts.clean > 0.5, (right > 0.5).long(), 2)
        rows = rank.argsort(stable=True)[:_EXAMPLES]
        images = points(rows)
        triples = zip(
            self.y[rows].tolist(), self.target.predict(images).tolist(), images.cpu(), strict=True
        )
        return [Example(attack, size, *triple) for triple in triples]


def measure(
    target: Target,
    x: Tensor,
    y: Tensor,
    plan: Plan,
    generator: torch.Generator,
    advance: Callable[[], object],
) -> tuple[Measured, Tensor]:
    """The measurements, and the worst input found under the threat for each image."""
    block, threat, found = _Block(target, x, y, plan), plan.threat, {}
    for name, method in plan.distances.items():
        found[name] = deepfool_block(target, x, y, method)
        advance()
    own = {
        name: points_of(name, attack, target, x, y, threat) for name, attack in plan.attacks.items()
    }
    cascades: list[Cascade] = []
    radius = []
    for member, ball in enumerate(threat.members):
        cascade, radii = block.begun(member, list(found.values()))
        for earlier in cascades:
            cascade.offer("apgd", earlier.worst)
        for stage in plan.stages[member]:
            cascade.run(stage, generator)
            advance()
        for name, points in own.items():
            cascade.offer(name, points)
        radii.draw_in(cascade)
        if plan.traced:
            sizes = [size * threat.unit(ball) for size in plan.traced]
            radii.trace(cascade, sizes, plan.stages[member], block.proved, generator)
            cascade.offer("deepfool", radii.nearest)
        cascade.conclude()
        cascades.append(cascade)
        radius.append(radii.agreeing_with(cascade) / threat.unit(ball))

    # Under a union, each image's worst input is the one that is most surely wrong.
    harm = iter([c.lead.tanh() / 1000 - c.right for c in cascades])
    worst = best_of([c.worst for c in cascades], lambda _: next(harm))
    clean, fgsm = block.verdicts.clean, block.verdicts.right[:, plan.sizes.index(threat.size)]
    members = torch.stack([c.right for c in cascades], 1)
    robust = members.amin(1)
    if target.randomised:
        clean, fgsm, robust = (target.verdict(p, y)[0] for p in (x, block.fgsm(threat.size), worst))
    alone = [target.verdict(points, y)[0] * (clean > 0) for points in own.values()]
    attacks = torch.stack([clean, *alone], 1)[:, 1:]
    outcomes = Outcomes(
        clean, fgsm, robust, members, attacks, torch.stack(radius).amin(0), cascades[0].skip
    )
    first = [
        next(filter(None, names), None)
        for names in zip(*(c.broken_by for c in cascades), strict=True)
    ]
    distances = {
        name: Distances(f.distance, f.status, f.iterations, method.ball.fitted(x).length(x))
        for name, method in (plan.reported or plan.distances).items()
        for f in [deepfool_block(target, x, y, method) if plan.reported else found[name]]
    }
    shown = [
        example
        for size, right in zip(plan.sizes, block.verdicts.right.T, strict=True)
        for example in block.shown("FGSM", size, right, partial(block.fgsm, size))
    ]
    shown += block.shown("worst", threat.size, robust, lambda rows: worst[rows])
    return Measured(block.verdicts, distances, outcomes, first, shown), worst
