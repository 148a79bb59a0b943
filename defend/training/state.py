"""All that training needs in order to go on after an epoch as if it had never stopped."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from defend.backends import ranks
from defend.backends.backend import Backend
from defend.data.examples import Examples
from defend.errors import DefendError
from defend.storage import migrations
from defend.storage.files import read_header, read_tensors, write_tensors
from defend.storage.identity import (
    Identity,
    code_digest,
    described,
    digest,
    left_alone,
    own_methods,
)
from defend.threats.threat import Threat
from defend.training.history import Epoch
from defend.training.objectives import Objective
from defend.training.settings import Settings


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
    facts = {
        "objective": {"name": type(objective).__name__} | described(settings),
        "train": described(vars(plan)),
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
        },
    }
    return Identity(facts, left_alone(objective=objective, train=plan))


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    backend: Backend
    identity: Identity = field(default_factory=lambda: Identity({}))
    epochs: list[Epoch] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)
    best_epoch: int = 0

    def keep_as_best(self) -> None:
        self.best = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.best_epoch = len(self.epochs)

    def save(self, path: Path) -> None:
        generators = self.backend.generator_states()
        groups = {"model": self.model.state_dict(), "best": self.best, "generator": generators}
        groups |= {f"optimizer.{i}": s for i, s in self.optimizer.state_dict()["state"].items()}
        tensors = {f"{g}/{name}": t for g, group in groups.items() for name, t in group.items()}
        epochs = [asdict(epoch) for epoch in self.epochs]
        write_tensors(
            path,
            tensors,
            {"identity": self.identity.facts, "epochs": epochs, "best": self.best_epoch},
        )

    def restore(self, path: Path) -> None:
        header = ranks.from_first(read_header, path, migrations.state) or {}
        stored = header.get("identity")
        if difference := self.identity.difference(stored) if stored else "it holds no state":
            raise DefendError(
                f"{path} is the state of another training job: {difference}. Choose another "
                "path, or delete it."
            )
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in ranks.from_first(read_tensors, path).items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor
        self.model.load_state_dict(groups["model"])
        for i, weight in enumerate(self.optimizer.param_groups[0]["params"]):
            # The fused optimisers need each moment laid out in memory as its weight is.
            self.optimizer.state[weight] = {
                name: t.to(self.backend.device)
                if name == "step"
                else torch.empty_like(weight).copy_(t)
                for name, t in groups.get(f"optimizer.{i}", {}).items()
            }
        self.backend.restore_generators(groups["generator"])
        self.epochs = [Epoch(**epoch) for epoch in header["epochs"]]
        self.best, self.best_epoch = groups.get("best", {}), header["best"]
