"""`defend.evaluate`: measure a model a block at a time, and sum the blocks up in a report."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from defend.attacks.classifier import Classifier, examine
from defend.attacks.deepfool import describe
from defend.attacks.geometry import UNIT, Bounds, check_eps
from defend.audit import findings
from defend.audit.block import METHODS, Measured, Outcomes, measure
from defend.audit.cascade import ATTACKS, STAGES, UNBROKEN, Effort
from defend.audit.certify import can_certify
from defend.audit.distances import Distances
from defend.audit.report import Report
from defend.audit.statistics import curve, share
from defend.audit.sweep import Verdicts, blocks_of, checked_epsilons, sweep
from defend.backends import ranks
from defend.backends.progress import progress_bar
from defend.data.examples import Batch, Data, Examples, examples, spread
from defend.errors import look_up, require

DEFAULT_EPS = 0.3
_CURVE_STEPS = 60


def _set_aside(
    net: Classifier, data: Examples, indices: Tensor, epsilons: list[float]
) -> tuple[Batch, list[Verdicts]]:
    """The images to audit, and FGSM's verdicts on this rank's part of the others, in one pass."""
    x = torch.empty(len(indices), *data.sample.shape[1:], dtype=net.dtype, device="cpu")
    y = torch.empty_like(indices)
    chosen = torch.zeros(len(data), dtype=torch.bool, device="cpu").index_fill_(0, indices, True)
    others, seen, kept = [], 0, 0
    for images, labels in blocks_of(net, data):
        mask = chosen[seen : seen + len(images)]
        rows = slice(kept, kept + int(mask.sum()))
        x[rows], y[rows] = images[mask], labels[mask]
        rest = (~mask).nonzero()[:, 0]
        if len(rest := rest[ranks.own_part(len(rest))]):
            others.append(sweep(net, images[rest], labels[rest], epsilons)[0].cpu())
        seen, kept = seen + len(images), rows.stop
    return (x, y), others


def evaluate(
    model: nn.Module,
    data: Data,
    eps: float | None = None,
    *,
    effort: Effort = "default",
    n: int | None = None,
    epsilons: Iterable[float] | None = None,
    bounds: Bounds = UNIT,
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """Measure `model` against L∞ attacks of size `eps`.

    `eps` defaults to the ε that `fit` or `load` noted on the model, or else to 0.3. Clean and FGSM
    accuracy use all of `data`; DeepFool and the audit use `n` evenly spread images, by default all.
    """
    eps = float(getattr(model, "training_eps", DEFAULT_EPS) if eps is None else eps)
    check_eps(eps, bounds)
    require(n is None or n >= 1, f"n must be at least 1, not {n}.")
    stages = look_up("effort", effort, STAGES)
    sizes = sorted({*checked_epsilons(epsilons, bounds), eps})
    given = examples(data, bounds)
    indices = spread(len(given), n or len(given))

    with examine(model, given.sample, bounds) as net:
        own = ranks.own_part(len(indices))
        count = math.ceil(len(indices[own]) / net.block_size)
        generator, parts = net.generator(seed + ranks.rank()), list[Measured]()
        with progress_bar(
            "evaluating" if progress else None, count * (len(stages) + len(METHODS))
        ) as bar:
            (images, labels), others = _set_aside(net, given, indices, sizes)
            images, labels = images[own], labels[own]
            for i in range(count):
                rows = slice(len(images) * i // count, len(images) * (i + 1) // count)
                x, y = images[rows].to(net.device), labels[rows].to(net.device)
                measured, worst = measure(net, x, y, eps, sizes, stages, generator, bar.update)
                parts = parts or [measured.room_for(len(images))]
                parts[0].put(rows, measured)
                images[rows] = worst
    if ranks.count() > 1:  # one part from each rank that had images
        parts, others = ranks.gathered(parts), ranks.gathered(others)
        images = torch.cat(ranks.gathered([images.clone()]))

    audited = Verdicts.join([part.verdicts for part in parts])
    everything = Verdicts.join([part.verdicts for part in parts] + others)
    outcomes = Outcomes.join([part.outcomes for part in parts])
    robust = share(outcomes.broken_by == UNBROKEN)
    broken_by = tuple(None if i == UNBROKEN else ATTACKS[i] for i in outcomes.broken_by.tolist())
    grid = sorted({*sizes, *(round(sizes[-1] * i / _CURVE_STEPS, 9) for i in range(_CURVE_STEPS))})
    clean_right = everything.clean == everything.y
    return Report(
        eps=eps,
        effort=effort,
        bounds=bounds,
        clean=share(clean_right),
        robust=robust,
        certified=share(outcomes.safe) if can_certify(net) else None,
        fgsm=curve(sizes, everything.right),
        worst_case=curve(grid, outcomes.radius[:, None] > outcomes.radius.new_tensor(grid)),
        deepfool={name: Distances.join([p.distances[name] for p in parts]) for name in METHODS},
        deepfool_algorithm=describe(METHODS["l2"], bounds),
        findings=(
            *findings.masking(share(audited.right[:, sizes.index(eps)]).value, robust.value, eps),
            *findings.search_ahead(broken_by),
            *findings.zero_gradients(everything.flat),
            *findings.label_leaking(
                clean_right, everything.attacked == everything.y[:, None], sizes
            ),
            *findings.randomness(net.randomised),
        ),
        examples=tuple(parts[0].examples),
        indices=indices,
        adversarial=images.to(given.sample.device),
        radius=outcomes.radius,
        broken_by=broken_by,
    )
