"""`defend.evaluate`: measure a model a block at a time, and sum the blocks up in a report."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from torch import Tensor

from defend.attacks.planes import Method
from defend.audit import findings
from defend.audit.block import Measured, Outcomes, Plan, measure
from defend.audit.distances import Distances
from defend.audit.ledger import Ledger
from defend.audit.own_attacks import OwnAttack, named
from defend.audit.plans import Effort, stages_for
from defend.audit.radii import AUDIT_SLIDES
from defend.audit.report import Report
from defend.audit.statistics import curve, share
from defend.audit.sweep import Verdicts, blocks_of, prepared, sweep
from defend.backends import ranks
from defend.backends.progress import progress_bar
from defend.bounds.margins import obstacle
from defend.data.examples import Data, Examples
from defend.data.held import Batch
from defend.data.splits import sample
from defend.errors import look_up, require
from defend.targets.adapter import Model
from defend.targets.defaults import AUTO, trained_threat
from defend.targets.target import Target, best_device, examine
from defend.threats.box import Bounds
from defend.threats.budgets import Budget, sweep_sizes, threat_of
from defend.threats.norms import L2, Linf
from defend.threats.threat import Threat

METHOD = 5  # raised whenever the audit changes, so that no stored figure is taken for a new one


def _set_aside(
    target: Target, data: Examples, indices: Tensor, plan: Plan
) -> tuple[Batch, list[Verdicts]]:
    """The images to audit, and FGSM's verdicts on this rank's part of the others, in one pass."""
    x = torch.empty(len(indices), *data.sample.shape[1:], dtype=target.dtype, device="cpu")
    y = torch.empty_like(indices)
    chosen = torch.zeros(len(data), dtype=torch.bool, device="cpu").index_fill_(0, indices, True)
    others: Verdicts | None = None
    seen = kept = swept = 0
    for images, labels in blocks_of(target, data):
        mask = chosen[seen : seen + len(images)]
        rows = slice(kept, kept + int(mask.sum()))
        x[rows], y[rows] = images[mask], labels[mask]
        rest = (~mask).nonzero()[:, 0]
        if len(rest := rest[ranks.own_part(len(rest))]):
            verdicts, _ = sweep(target, images[rest], labels[rest], plan.threat, plan.sizes)
            others = verdicts.room_for(len(data) - len(indices)) if others is None else others
            others.put(slice(swept, swept := swept + len(rest)), verdicts)
        seen, kept = seen + len(images), rows.stop
    return (x, y), [] if others is None else [others.first(swept)]


def _distances(threat: Threat) -> dict[str, Method]:
    """L2 and L∞ always, and the threat's own norms."""
    balls = [ball.within(threat.box) for ball in (L2(1), Linf(1))] + [*threat.members]
    return {ball.name: Method(ball, max(ball.refine, AUDIT_SLIDES)) for ball in balls}


def _audited(
    target: Target, data: Examples, indices: Tensor, plan: Plan, seed: int, progress: bool
) -> tuple[list[Measured], list[Verdicts], Tensor]:
    """From each rank its measurements and its other verdicts; and all the worst inputs."""
    own = ranks.own_part(len(indices))
    count = math.ceil(len(indices[own]) / target.block_size)
    generator, parts = target.backend.generator(seed + ranks.rank()), list[Measured]()
    with progress_bar("evaluating" if progress else None, count * plan.steps) as bar:
        (images, labels), others = _set_aside(target, data, indices, plan)
        images, labels = images[own], labels[own]
        for i in range(count):
            rows = slice(len(images) * i // count, len(images) * (i + 1) // count)
            x, y = images[rows].to(target.device), labels[rows].to(target.device)
            measured, worst = measure(target, x, y, plan, generator, bar.update)
            parts = parts or [measured.room_for(len(images))]
            parts[0].put(rows, measured)
            images[rows] = worst
    if ranks.count() == 1:
        return parts, others, images
    return (
        ranks.gathered(parts),
        ranks.gathered(others),
        torch.cat(ranks.gathered([images.clone()])),
    )


def _ledger(parts: list[Measured], indices: Tensor, plan: Plan) -> Ledger:
    def verdicts(values: Tensor) -> list[float]:
        return [int(v) if v in (0, 1) else round(v, 6) for v in values.tolist()]

    found, members = Outcomes.join([part.outcomes for part in parts]), plan.threat.members
    names = [ball.name for ball in members] if len(members) > 1 else []
    return Ledger(
        index=indices.tolist(),
        broken_by=[name for part in parts for name in part.broken_by],
        radius=[radius if radius < 1e30 else None for radius in found.radius.tolist()],
        clean=verdicts(found.clean),
        fgsm=verdicts(found.fgsm),
        robust=verdicts(found.robust),
        certified=found.safe.tolist() if plan.certify else None,
        members=dict(zip(names, map(verdicts, found.members.T), strict=False)),
        attacks=dict(zip(plan.attacks, map(verdicts, found.attacks.T), strict=True)),
    )


def evaluate(
    model: Model,
    data: Data,
    eps: Budget | None = None,
    *,
    effort: Effort = "default",
    n: int | None = None,
    epsilons: Iterable[float] | None = None,
    bounds: Bounds = AUTO,
    attacks: Iterable[OwnAttack] | Mapping[str, OwnAttack] = (),
    deepfool: Literal["refined", "paper"] = "refined",
    surrogate: Model | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """See `defend.evaluate`, which adds logging."""
    require(n is None or n >= 1, f"n must be at least 1, not {n}.")
    module, given, box = prepared(model, data, eps, bounds)
    threat = trained_threat(module, box) if eps is None else threat_of(eps, box)
    sizes = sorted({*sweep_sizes(threat, epsilons), threat.size})
    traced = {*sizes} - {0, threat.size} if effort == "full" and epsilons is not None else set()
    indices = sample(len(given), n or len(given), seed)

    device = best_device(device, given.sample, module, surrogate)
    with examine(
        module, given.sample, box, surrogate=surrogate, device=device, seed=seed
    ) as target:
        few = given.sample[:4].to(target.device, target.dtype)
        fitted = threat.fitted(few)
        stages = [stages_for(b, effort, target) for b in threat.members]
        uncertified = obstacle(target, few, fitted)
        distances = _distances(fitted)
        papers = {name: Method(m.ball.within(None), 0, None) for name, m in distances.items()}
        reported = look_up("deepfool", deepfool, {"refined": {}, "paper": papers})
        plan = Plan(
            fitted, sizes, [*traced], stages, distances, not uncertified, reported, named(attacks)
        )
        parts, others, images = _audited(target, given, indices, plan, seed, progress)

    everything = Verdicts.join([part.verdicts for part in parts] + others)
    observed = [
        *findings.about_model(target.source, target.randomised, everything.flat),
        *findings.label_leaking(everything.clean, everything.attacked.amin(1), sizes),
    ]
    return Report(
        threat=threat,
        effort=effort,
        clean=share(everything.clean),
        fgsm=curve(sizes, everything.right),
        audited_fgsm=curve(sizes, everything.right[: len(indices)]),
        ledger=_ledger(parts, indices if given.places is None else given.places[indices], plan),
        adversarial=images.to(given.sample.device),
        cascaded=tuple(sorted({threat.size, *traced})),
        deepfool={name: Distances.join([p.distances[name] for p in parts]) for name in distances},
        deepfool_algorithm=str((reported or distances)["l2"]),
        gradient=target.source,
        randomised=target.randomised,
        uncertified=uncertified,
        observed=tuple(observed),
        examples=tuple(parts[0].examples),
        architecture=f"{module}\n{sum(weight.numel() for weight in module.parameters()):,} weights",
        environment=target.backend.environment,
    )
