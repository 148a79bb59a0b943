"""All that training needs in order to go on after an epoch as if it had never stopped."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from defend.backends import ranks
from defend.errors import DefendError
from defend.storage.files import read_header, read_tensors, write_tensors
from defend.training.history import Epoch


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    job: dict[str, str]  # the objective, settings and sizes, so that no other job resumes this one
    epochs: list[Epoch] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)
    best_epoch: int = 0

    def keep_as_best(self) -> None:
        self.best = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.best_epoch = len(self.epochs)

    def save(self, path: Path) -> None:
        generators = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state(self.device)
        groups = {"model": self.model.state_dict(), "best": self.best, "generator": generators}
        groups |= {f"optimizer.{i}": s for i, s in self.optimizer.state_dict()["state"].items()}
        tensors = {f"{g}/{name}": t for g, group in groups.items() for name, t in group.items()}
        epochs = [asdict(epoch) for epoch in self.epochs]
        write_tensors(path, tensors, {"job": self.job, "epochs": epochs, "best": self.best_epoch})

    def restore(self, path: Path) -> None:
        header = ranks.from_first(read_header, path)
        # A setting that only a newer version knows does not make it another job.
        if not (header and "job" in header and header["job"].items() <= self.job.items()):
            raise DefendError(
                f"{path} is the state of another training job. Choose another path, or delete it."
            )
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in ranks.from_first(read_tensors, path).items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor
        self.model.load_state_dict(groups["model"])
        for i, weight in enumerate(self.optimizer.param_groups[0]["params"]):
            # The fused optimisers need each moment laid out in memory as its weight is.
            self.optimizer.state[weight] = {
                name: t.to(self.device) if name == "step" else torch.empty_like(weight).copy_(t)
                for name, t in groups.get(f"optimizer.{i}", {}).items()
            }
        torch.set_rng_state(groups["generator"]["cpu"])
        if self.device.type == "cuda" and "cuda" in groups["generator"]:
            torch.cuda.set_rng_state(groups["generator"]["cuda"], self.device)
        self.epochs = [Epoch(**epoch) for epoch in header["epochs"]]
        self.best, self.best_epoch = groups.get("best", {}), header["best"]
