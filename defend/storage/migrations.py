"""From format 1 to format 2. Each function takes one kind of stored record."""

import ast
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from defend.storage.identity import UNRECORDED

Record = dict[str, Any]
_NEW_DIGESTS = ("train", "validation", "imports", "layers")


def manifest(old: Record) -> Record:
    """`experiment.json`. How a model is measured no longer tells one training job from another."""
    new: Record = {"written": UNRECORDED}
    for name, facts in old.items():
        if "train" in facts:
            facts["sha256"].pop("test", None)
            probe = facts.pop("evaluate")["eps"]
            facts["selected_at"] = probe if facts["train"]["select"] else None
        if name != "comparison":
            facts["sha256"] = dict.fromkeys(_NEW_DIGESTS, UNRECORDED) | facts.get("sha256", {})
        new[name] = facts
    return new


def state(old: Record) -> Record:
    """The header of a training state. It held each setting's `repr`, and no digests."""
    if "job" not in old:
        return old
    job = old.pop("job")
    for key, text in job.items():
        job[key] = UNRECORDED
        with suppress(ValueError, SyntaxError):
            job[key] = ast.literal_eval(text)
    names = list(job)
    first = names.index("epochs")
    facts = {
        "objective": {"name": job["objective"]} | {key: job[key] for key in names[3:first]},
        "train": {key: job[key] for key in names[first:]},
        "examples": job["examples"],
        "shapes": job["shapes"],
        "seed": UNRECORDED,
        "selected_at": UNRECORDED,
        "sha256": dict.fromkeys(("train", "validation", "model", "objective", "start"), UNRECORDED),
    }
    return old | {"identity": facts}


def optimizer(groups: dict[str, dict[str, Tensor]], fresh: Optimizer) -> Record:
    """An optimiser's state dict, from a training state that held a group for each weight."""
    # The fused optimisers need each moment laid out in memory as its weight is.
    moments = {
        i: {n: t if n == "step" else torch.empty_like(weight).copy_(t) for n, t in stored.items()}
        for i, weight in enumerate(fresh.param_groups[0]["params"])
        if (stored := groups.get(f"optimizer.{i}"))
    }
    return fresh.state_dict() | {"state": moments}
