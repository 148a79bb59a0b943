"""All that training needs in order to go on as if it had never stopped."""

import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from defend.backends import ranks
from defend.backends.backend import Backend
from defend.errors import DefendError
from defend.storage import migrations
from defend.storage.files import read_header
from defend.storage.identity import Identity
from defend.storage.tensors import read_tensors, write_tensors
from defend.training.averaging import Average
from defend.training.history import Epoch
from defend.training.updates import Updater

Generators = dict[str, Tensor]


@dataclass
class Midway:
    """One rank's place within an epoch."""

    loss: Tensor  # summed over the examples so far
    generators: Generators
    steps: int = 0
    examples: int = 0
    seconds: float = 0.0
    eps: float = 0.0  # of the last step
    rate: float = 0.0


def _on_cpu(value: Any) -> Any:
    if type(value) is dict:
        return {key: _on_cpu(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_on_cpu, value)]
    return value.cpu() if isinstance(value, Tensor) else value


def _packed(value: Any) -> Tensor:
    """Optimisers and schedulers keep nested Python values, which safetensors cannot hold."""
    torch.save(_on_cpu(value), content := io.BytesIO())
    return torch.frombuffer(content.getbuffer(), dtype=torch.uint8)


@dataclass
class State:
    model: nn.Module
    updater: Updater
    average: Average
    backend: Backend
    identity: Identity = field(default_factory=lambda: Identity({}))
    epochs: list[Epoch] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)
    best_epoch: int = 0
    midway: Midway | None = None  # where the first epoch after `restore` goes on from

    def save(self, path: Path, opening: Generators, midway: Midway | None = None) -> None:
        """`opening` holds the generators as the unfinished epoch began. Every rank must call it."""
        places = ranks.gathered([] if midway is None else [vars(midway)])
        ranks.from_first(self._write, path, opening, places)

    def _write(self, path: Path, opening: Generators, places: list[dict[str, Any]]) -> None:
        rest = {"parts": [part.state_dict() for part in self.updater.parts], "midway": places}
        groups = {
            "model": self.model.state_dict(),
            "best": self.best,
            "average": self.average.values,
            "generator": opening,
            "rest": {"packed": _packed(rest)},
        }
        tensors = {f"{g}/{name}": t for g, group in groups.items() for name, t in group.items()}
        epochs = [asdict(epoch) for epoch in self.epochs]
        header = {"identity": self.identity.facts, "epochs": epochs, "best": self.best_epoch}
        write_tensors(path, tensors, header)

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
        if "rest" in groups:
            packed = io.BytesIO(groups["rest"]["packed"].numpy().tobytes())
            rest = torch.load(packed, map_location="cpu", weights_only=True)
        else:
            rest = {"parts": [migrations.optimizer(groups, self.updater.parts[0])], "midway": []}
        self.model.load_state_dict(groups["model"])
        for part, state in zip(self.updater.parts, rest["parts"], strict=True):
            part.load_state_dict(state)
        for name, values in groups.get("average", {}).items():
            self.average.values[name].copy_(values)
        self.backend.restore_generators(groups["generator"])
        self.epochs = [Epoch(**epoch) for epoch in header["epochs"]]
        self.best, self.best_epoch = groups.get("best", {}), header["best"]
        if places := rest["midway"]:
            self.midway = Midway(**places[ranks.rank() % len(places)])
