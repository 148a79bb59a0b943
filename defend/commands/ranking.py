"""Ranking models that were measured on the same images."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from defend.attacks.transfer import transfer
from defend.audit.statistics import holm, mcnemar
from defend.reporting.record import with_verdicts
from defend.storage.files import Record
from defend.threats.names import described
from defend.threats.threat import Threat

MOST_MODELS = 100


def _differences(survived: Tensor) -> list[Record]:
    pairs = list(combinations(range(len(survived)), 2))
    counts = [[int((survived[a] & ~survived[b]).sum()) for a, b in (p, p[::-1])] for p in pairs]
    chances = [mcnemar(*count) for count in counts]
    return [
        {"runs": pair, "only_survived": count, "p": p, "significant": adjusted < 0.05}
        for pair, count, p, adjusted in zip(pairs, counts, chances, holm(chances), strict=True)
    ]


def ranked(
    runs: list[Record],
    models: Sequence[nn.Module],
    inputs: Sequence[Tensor],
    y: Tensor,
    threat: Threat,
    device: str | torch.device | None,
) -> Record:
    """The results of a comparison. `inputs` holds the audited images in each model's shape."""
    right = transfer(models, inputs, y, threat, device).cpu()
    # An example from another model is an attack too, so its hits count.
    runs = [
        with_verdicts(run, "transfer", right[:, i].amin(0).tolist()) for i, run in enumerate(runs)
    ]
    order = sorted(
        range(len(runs)), key=lambda i: (-runs[i]["robust_accuracy"], -runs[i]["clean_accuracy"])
    )
    runs = [runs[i] for i in order]
    survived = torch.tensor([[not by for by in run["images"]["broken_by"]] for run in runs])
    matrix = right[order][:, order].amin(2).double().mean(2).tolist()
    return {
        "title": "Comparison",
        "description": f"Every model on the same {len(y)} images, at ε = {described(threat.spec)}.",
        "runs": runs,
        "comparison": {"transfer": matrix, "differences": _differences(survived)},
    }
