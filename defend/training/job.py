"""What tells one call of `fit` from another, so that only the same job resumes."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from defend import plugins
from defend.data.examples import Examples
from defend.storage.identity import (
    Identity,
    code_digest,
    described,
    digest,
    left_alone,
    own_methods,
)
from defend.threats.threat import Threat
from defend.training.objectives import Objective
from defend.training.settings import PLUGINS, Settings

# What a scheduler changes as it runs.
_RUNNING = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "optimizer")


def _setting(value: Any) -> Any:
    """An optimiser or a scheduler is told by how it was made, and not by how far it has run."""
    if isinstance(value, Optimizer):
        groups = [
            {key: g[key] for key in value.defaults if key not in ("lr", "momentum", "betas")}
            for g in value.param_groups
        ]
        return [type(value).__name__, described(value.defaults), described(groups)]
    if isinstance(value, LRScheduler):
        made = {k: v for k, v in vars(value).items() if k not in _RUNNING and not k.startswith("_")}
        inner = [*map(_setting, vars(value).get("_schedulers", ()))]
        return [type(value).__name__, described(made), inner]
    return described(value)


def identity_of(
    model: nn.Module,
    train: Examples,
    validation: Examples | None,
    objective: Objective,
    plan: Settings,
    seed: int | None,
    probed: Threat,
) -> Identity:
    """All that decides the trained weights, but for first weights that were drawn at random."""
    settings = vars(objective) | {"eps": objective.threat().spec}
    loaded = [vars(module).get("training_start") for module in model.modules()]
    named = {key: name for key in PLUGINS if isinstance(name := getattr(plan, key), str)}
    facts = {
        "objective": {"name": type(objective).__name__} | described(settings),
        "train": {key: _setting(value) for key, value in vars(plan).items()},
        "examples": len(train),
        "shapes": [list(weight.shape) for weight in model.parameters()],
        "seed": seed,
        "selected_at": probed.spec if plan.select else None,
        "sha256": {
            "train": train.digest(),
            "validation": validation and validation.digest(),
            "model": code_digest(model),
            "objective": digest(described(own_methods(type(objective)))),
            "start": digest([*filter(None, loaded)]),
            **plugins.digests_of(named),
        },
    }
    return Identity(facts, left_alone(objective=objective, train=plan))
