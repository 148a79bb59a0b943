"""Every measurement on one block of audited images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat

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
from defend.threats.union import best_of, highest

_EXAMPLES, _CANDIDATES = 5, 100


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

    def room_for(self, count: int) -> Measured:
        """Results kept block by block would pin the freed heap between them, and memory grow."""
        distances = {name: found.room_for(count) for name, found in self.distances.items()}
        verdicts, outcomes = self.verdicts.room_for(count), self.outcomes.room_for(count)
        return Measured(verdicts, distances, outcomes, [None] * count, self.examples)

    def put(self, rows: slice, part: Measured) -> None:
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

    def searched(
        self,
        member: int,
        found: Sequence[Found],
        others: Mapping[str, Tensor],
        generator: torch.Generator,
        advance: Callable[[], object],
    ) -> tuple[Cascade, Tensor]:
        """The whole search under one member, and its radii. `others` are the user's points."""
        (cascade, radii), stages = self.begun(member, found), self.plan.stages[member]
        unit = self.plan.threat.unit(cascade.ball)
        for stage in stages:
            cascade.run(stage, generator)
            advance()
        for name, points in others.items():
            cascade.offer(name, points)
        radii.draw_in(cascade)
        if sizes := [size * unit for size in self.plan.traced]:
            radii.trace(cascade, sizes, stages, self.proved, generator)
            cascade.offer("deepfool", radii.nearest)
        cascade.conclude()
        return cascade, radii.agreeing_with(cascade) / unit

    def outcomes(
        self, cascades: list[Cascade], radii: list[Tensor], own: Mapping[str, Tensor], worst: Tensor
    ) -> Outcomes:
        """A randomised model's verdicts are all taken anew, on many draws."""
        size, members = self.plan.threat.size, torch.stack([c.right for c in cascades], 1)
        clean, robust = self.verdicts.clean, members.amin(1)
        fgsm = self.verdicts.right[:, self.plan.sizes.index(size)]
        if self.target.randomised:
            points = self.x, self.fgsm(size), worst
            clean, fgsm, robust = (self.target.verdict(p, self.y)[0] for p in points)
        attacks = clean.new_empty(len(clean), len(own))
        for column, found in zip(attacks.T, own.values(), strict=True):
            column.copy_(self.target.verdict(found, self.y)[0] * (clean > 0))
        radius = torch.stack(radii).amin(0)
        return Outcomes(clean, fgsm, robust, members, attacks, radius, cascades[0].skip)

    def distances(self, found: Mapping[str, Found]) -> dict[str, Distances]:
        reported = {}
        for name, method in (self.plan.reported or self.plan.distances).items():
            f = (
                deepfool_block(self.target, self.x, self.y, method)
                if self.plan.reported
                else found[name]
            )
            size = method.ball.fitted(self.x).length(self.x)
            reported[name] = Distances(f.distance, f.status, f.iterations, size)
        return reported

    def examples(self, robust: Tensor, worst: Tensor) -> Iterator[Example]:
        """The same few images, clean, under FGSM at each size, and at their worst.

        Images that the attacks broke come first, and clean mistakes last. Few share a class.
        """
        kind = torch.where(self.verdicts.clean > 0.5, (robust > 0.5).long(), 2)
        order = kind.argsort(stable=True)[:_CANDIDATES]
        repeated = (self.y[order] == self.y[order, None]).tril(-1).any(1)
        rank = repeated.long() + 2 * (kind[order] == 2)
        rows = order[rank.argsort(stable=True)[:_EXAMPLES]]
        swept = zip(repeat("FGSM"), sorted({0.0, *self.plan.sizes}))
        for attack, size in (*swept, ("worst", self.plan.threat.size)):
            images = worst[rows] if attack == "worst" else self.fgsm(size, rows)
            labels, guesses = self.y[rows].tolist(), self.target.predict(images).tolist()
            for label, guess, image in zip(labels, guesses, images.cpu(), strict=True):
                yield Example(attack, size, label, guess, image)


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
    own = {name: points_of(name, run, target, x, y, threat) for name, run in plan.attacks.items()}
    searches = [
        block.searched(member, list(found.values()), own, generator, advance)
        for member in range(len(threat.members))
    ]
    cascades, radii = [cascade for cascade, _ in searches], [radius for _, radius in searches]
    # Under a union, each image's worst input is the one that is most surely wrong.
    worst = highest([c.worst for c in cascades], [c.lead.tanh() / 1000 - c.right for c in cascades])
    by_member = zip(*(cascade.broken_by for cascade in cascades), strict=True)
    broken_by = [next(filter(None, names), None) for names in by_member]
    outcomes = block.outcomes(cascades, radii, own, worst)
    examples = list(block.examples(outcomes.robust, worst))
    return Measured(block.verdicts, block.distances(found), outcomes, broken_by, examples), worst
