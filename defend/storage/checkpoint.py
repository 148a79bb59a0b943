"""Checkpoints: a model's weights, with what is needed to rebuild and evaluate it."""

from dataclasses import asdict, dataclass
from pathlib import Path

import pydantic
import torch
from torch import nn

from defend import catalog
from defend.errors import DefendError, require, unknown
from defend.models.architectures import Blueprint
from defend.storage.files import read_tensors, write_tensors

FILE_NAME = "model.safetensors"


@dataclass(frozen=True)
class Card:
    """The header of a checkpoint. `eps` and `data` are the defaults for evaluating it."""

    model: Blueprint
    data: str
    eps: float


def save(path: Path, model: nn.Module, card: Card) -> None:
    write_tensors(path, model.state_dict(), asdict(card))


def locate(source: str | Path) -> Path:
    """The checkpoint that a shipped name, a run folder or a file name stands for."""
    shipped = catalog.checkpoints()
    if isinstance(source, str) and source in shipped:
        return shipped[source]
    path = Path(source).expanduser()
    if path.is_dir():
        found = sorted([*path.glob(FILE_NAME), *path.glob(f"*/{FILE_NAME}")])
        require(found, f"{path} holds no {FILE_NAME}. If its training stopped early, run it again.")
        folders = ", ".join(str(file.parent) for file in found)
        require(len(found) == 1, f"{path} holds {len(found)} models. Name one of: {folders}.")
        return found[0]
    if not path.exists():
        if path.name == str(source) and not path.suffix:
            raise unknown("model", path.name, shipped)
        raise DefendError(f"There is no model at {path}.")
    return path


def read(source: str | Path) -> tuple[nn.Module, Card]:
    path = locate(source)
    weights, header = read_tensors(path)
    try:
        card = pydantic.TypeAdapter(Card).validate_python(header)
    except pydantic.ValidationError as error:
        raise DefendError(f"{path} is not a model checkpoint: it names no architecture.") from error
    # Built without storage, so a header that claims absurd sizes allocates nothing.
    with torch.device("meta"):
        model = card.model.build()
    try:
        model.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise DefendError(f"The weights in {path} do not fit its {card.model.name!r}.") from error
    vars(model)["training_eps"] = card.eps
    return model.float().eval(), card


def load(source: str | Path) -> nn.Module:
    """A float32 model on the CPU, in eval mode, from a shipped name, a run folder or a file."""
    return read(source)[0]
