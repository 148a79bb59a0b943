"""Checkpoints: a model's weights, with what is needed to rebuild and evaluate it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pydantic
import torch
from torch import nn

from defend import catalog
from defend.errors import DefendError, require, unknown
from defend.models import factories
from defend.models.blueprint import Blueprint
from defend.storage.files import read_header, write_tensors
from defend.storage.weights import put, read_weights

FILE_NAME = "model.safetensors"
Channels = float | Sequence[float] | None


@dataclass(frozen=True)
class Card:
    """The header of a checkpoint. All but `model` are the defaults for evaluating it."""

    model: Blueprint
    data: str | None = None
    eps: float | None = None
    bounds: tuple[float, float] | None = (0.0, 1.0)
    classes: tuple[int, ...] | None = None  # the data's classes that it tells apart, if not all
    held_out: bool = False  # it was trained on `data`, but for a fifth that is the test set


def save(path: Path, model: nn.Module, card: Card) -> None:
    write_tensors(path, model.state_dict(), asdict(card))


def is_code(source: str | Path) -> bool:
    """Whether `source` names a factory or a timm model, and not a file."""
    named = isinstance(source, str) and not Path(source).exists()
    return named and (factories.is_factory(str(source)) or str(source).startswith(factories.TIMM))


def locate_all(source: str | Path) -> list[Path]:
    """The files that a shipped name, a folder or a file name stands for."""
    shipped = catalog.checkpoints()
    if isinstance(source, str) and source in shipped:
        return [shipped[source]]
    path = Path(source).expanduser()
    if path.is_dir():
        found = sorted([*path.glob(FILE_NAME), *path.glob(f"*/{FILE_NAME}")])
        require(found, f"{path} holds no {FILE_NAME}. If its training stopped early, run it again.")
        return found
    if not path.exists():
        if path.name == str(source) and not path.suffix:
            raise unknown("model", path.name, shipped)
        raise DefendError(f"There is no model at {path}.")
    return [path]


def locate(source: str | Path) -> Path:
    found = locate_all(source)
    folders = ", ".join(str(file.parent) for file in found)
    require(len(found) == 1, f"{source} holds {len(found)} models. Name one of: {folders}.")
    return found[0]


def card_in(path: Path) -> Card | None:
    """None for weights that another program saved."""
    header = read_header(path) if path.suffix == ".safetensors" else None
    try:
        return None if header is None else pydantic.TypeAdapter(Card).validate_python(header)
    except pydantic.ValidationError as error:
        raise DefendError(f"{path} is not a model checkpoint: it names no architecture.") from error


def fill(model: nn.Module, blueprint: Blueprint, path: Path, *, assign: bool = False) -> None:
    """Load a file's weights. Only a checkpoint holds those of the normalisation in front."""
    card = card_in(path)
    if blueprint.normalises and not (card and card.model.normalises):
        assert isinstance(model, nn.Sequential)
        model = model[1]
    put(model, read_weights(path), path, assign=assign)


def channels(values: Channels) -> tuple[float, ...] | None:
    return None if values is None else tuple(np.ravel(values).astype(float).tolist())


def _chosen_card(source: str | Path, path: Path | None) -> Card:
    """A file says which factory made it, but only one that the user names is ever run."""
    card = card_in(path) if path else None
    if is_code(source):
        name = factories.absolute(str(source))
        if card:
            return replace(card, model=replace(card.model, name=name))
        return Card(
            Blueprint(name, **({} if factories.is_factory(name) else factories.timm_facts(name)))
        )
    if card is None:
        read_weights(locate(source))
        raise DefendError(
            f"{path} holds weights, but not their architecture. Name that as the model, and this "
            f"file as its weights: file.py:factory --weights {path}"
        )
    require(
        not factories.is_factory(card.model.name),
        f"{path} was built by the code {card.model.name!r}, which is run only if you name it. "
        f"Give that as the model, with --weights {path}",
    )
    return card


def read(
    source: str | Path,
    weights: str | Path | None = None,
    mean: Channels = None,
    std: Channels = None,
) -> tuple[nn.Module, Card]:
    """The model in eval mode, in the precision that it was saved in."""
    require(is_code(source) or not weights, f"{source} is not a factory, so it takes no weights.")
    path = (locate(weights) if weights else None) if is_code(source) else locate(source)
    card = _chosen_card(source, path)
    if mean is not None or std is not None:
        require(
            not (path and card_in(path)),
            f"{path} is a checkpoint, which holds its own normalisation. Leave out mean and std.",
        )
        card = replace(card, model=replace(card.model, mean=channels(mean), std=channels(std)))
    # Built without storage, so a header that claims absurd sizes allocates nothing.
    built_in = ":" not in card.model.name
    with torch.random.fork_rng([]), torch.device("meta") if built_in else nullcontext():
        model = card.model.build(pretrained=path is None)
    if path:
        fill(model, card.model, path, assign=built_in)
    if card.eps is not None:
        vars(model)["training_eps"] = card.eps
    return model.eval(), card


def load(
    source: str | Path,
    *,
    weights: str | Path | None = None,
    mean: Channels = None,
    std: Channels = None,
) -> nn.Module:
    """A float32 model on the CPU, in eval mode.

    `source` is a shipped name, a run folder or a checkpoint; or else `module:factory`,
    `file.py:factory` or `timm:NAME`, with the file of its `weights` and the `mean` and `std` that
    its inputs were normalised with.
    """
    return read(source, weights, mean, std)[0].float().cpu()
