"""Every measurement on one block of audited images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from defend.attacks.boundary import Method
from defend.attacks.classifier import Classifier
from defend.attacks.deepfool import REFINE, Status, deepfool_block
from defend.attacks.geometry import length
from defend.attacks.rows import Rows
from defend.audit.cascade import ATTACKS, UNBROKEN, Audit, Stage
from defend.audit.certify import can_certify, certified
from defend.audit.distances import Distances
from defend.audit.report import Example
from defend.audit.sweep import Verdicts, perturbed, sweep

# The worst-case curve rests on the L∞ distances, so they get more than the usual refinement.
METHODS = {"l2": Method(2.0, REFINE[2.0]), "linf": Method(math.inf, 20)}
_EXAMPLES = 5


@dataclass
class Outcomes(Rows):
    broken_by: Tensor  # an index into ATTACKS, or UNBROKEN
    radius: Tensor
    safe: Tensor


@dataclass(frozen=True)
class Measured:
    verdicts: Verdicts
    distances: dict[str, Distances]
    outcomes: Outcomes
    examples: list[Example]

    def room_for(self, count: int) -> "Measured":
        """Results kept block by block would pin the freed heap between them, and memory grow."""
        distances = {name: found.room_for(count) for name, found in self.distances.items()}
        verdicts, outcomes = self.verdicts.room_for(count), self.outcomes.room_for(count)
        return Measured(verdicts, distances, outcomes, self.examples)

    def put(self, rows: slice, part: "Measured") -> None:
        self.verdicts.put(rows, part.verdicts)
        self.outcomes.put(rows, part.outcomes)
        for name, found in self.distances.items():
            found.put(rows, part.distances[name])


def _examples(
    attack: str, eps: float, images: Tensor, y: Tensor, clean: Tensor, now: Tensor
) -> list[Example]:
    """Images that the attack broke first, then ones that it did not, then clean mistakes."""
    order = torch.where(clean == y, (now == y).long(), 2).argsort(stable=True)[:_EXAMPLES]
    return [
        Example(attack, eps, int(y[i]), int(now[i]), images[i].to("cpu", copy=True)) for i in order
    ]


def measure(
    net: Classifier,
    x: Tensor,
    y: Tensor,
    eps: float,
    epsilons: list[float],
    stages: list[Stage],
    generator: torch.Generator,
    advance: Callable[[], object],
) -> tuple[Measured, Tensor]:
    """The measurements, and the worst input found within `eps` of each image."""
    safe = certified(net, x, y, eps) if can_certify(net) else torch.zeros_like(y).bool()
    audit = Audit(net, x, y, eps, safe)
    verdicts, direction = sweep(net, x, y, epsilons)
    radius = x.new_full((len(x),), math.inf)
    shown: list[Example] = []
    for size, predicted in zip(epsilons, verdicts.attacked.T, strict=True):
        images, hit = perturbed(x, direction, size, net.bounds), predicted != y
        radius[hit] = radius[hit].clamp(max=size)
        shown += _examples("FGSM", size, images, y, verdicts.clean, predicted)
        if size <= eps:
            audit.offer("fgsm", images, hit | (size == eps))

    distances = {}
    for name, method in METHODS.items():
        found = deepfool_block(net, x, y, method)
        distances[name] = Distances(
            found.distance, found.status, found.iterations, length(x, method.norm)
        )
        reach = length(found.adversarial - x, math.inf).masked_fill(
            found.status == Status.NOT_FOOLED, math.inf
        )
        radius = torch.minimum(radius, reach)
        audit.offer("deepfool", found.adversarial)
        advance()
    for stage in stages:
        audit.run(stage, generator)
        advance()

    # The later attacks use the whole budget. Drawing their hits in tightens the curve below ε.
    late = (audit.broken_by > ATTACKS.index("deepfool")).nonzero()[:, 0]
    if len(late):
        closer = deepfool_block(net, x[late], y[late], METHODS["linf"], audit.worst[late])
        radius[late] = torch.minimum(radius[late], closer.distance)
    broken = audit.broken_by != UNBROKEN
    # At ε itself the curve follows the audit's verdicts, which the user's own model confirmed.
    beyond = torch.nextafter(x.new_tensor(eps), x.new_tensor(math.inf))
    radius = torch.where(broken, radius.clamp(max=eps), radius.clamp(min=beyond))
    shown += _examples("worst", eps, audit.worst, y, verdicts.clean, net.predict(audit.worst))
    outcomes = Outcomes(audit.broken_by, radius, safe & ~broken)
    return Measured(verdicts, distances, outcomes, shown), audit.worst
