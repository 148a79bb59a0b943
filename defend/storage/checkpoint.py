"""Checkpoints: where they are, and what their headers say."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pydantic
from torch import Tensor, nn

from defend import catalog, plugins
from defend.data.reading import Framing, Reading
from defend.errors import DefendError, require, unknown
from defend.models import factories
from defend.models.architectures import ARCHITECTURES
from defend.models.blueprint import Blueprint
from defend.storage.card import CARD, Card
from defend.storage.files import read_header, read_json
from defend.storage.layout import DEFAULT_ROOT, EVALUATION, MANIFEST, MODEL
from defend.storage.matching import matched
from defend.storage.tensors import write_tensors
from defend.storage.weights import put, read_weights

Channels = float | Sequence[float] | None


def save(path: Path, model: nn.Module, card: Card) -> None:
    write_tensors(path, model.state_dict(), asdict(card))


def is_code(source: str | Path) -> bool:
    """Whether `source` names a factory or a timm model, and not a file."""
    named = isinstance(source, str) and not Path(source).exists()
    return named and (plugins.is_plugin(str(source)) or str(source).startswith(plugins.TIMM))


def locate_all(source: str | Path) -> list[Path]:
    """The files that a folder, a file name or a shipped name stands for, in that order."""
    shipped, path = catalog.checkpoints(), Path(source).expanduser()
    found = sorted([*path.glob(MODEL), *path.glob(f"*/{MODEL}")]) if path.is_dir() else []
    if source in shipped and not (found or path.is_file() or (path / MANIFEST).exists()):
        return [shipped[str(source)]]
    if path.is_dir():
        below = [] if found else sorted(str(file.parent) for file in path.glob(f"*/*/{MODEL}"))
        require(not below, f"{path} holds experiments. Name a run, such as {''.join(below[:1])}.")
        require(found, f"{path} holds no {MODEL}. If its training stopped early, run it again.")
        return found
    if not path.exists():
        pattern = f"{glob.escape(path.name)}*/{MANIFEST}"
        near = sorted(
            {str(f.parent) for root in (path.parent, DEFAULT_ROOT) for f in root.glob(pattern)}
        )
        require(not near, f"There is no model at {path}. Did you mean {' or '.join(near[:3])}?")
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
        card = None if header is None else CARD.validate_python(header)
    except pydantic.ValidationError as error:
        raise DefendError(f"{path} is not a model checkpoint: it names no architecture.") from error
    if card and card.held_out and not card.unseen and path.with_name(EVALUATION).exists():
        return replace(card, fifth_sha256=read_json(path.with_name(EVALUATION)).get("test_sha256"))
    return card


def timm_card(name: str) -> Card:
    """A timm model's input and preprocessing, as it was published."""
    config = factories.timm_config(name)
    model = Blueprint(name, config.input_size, config.num_classes, {}, config.mean, config.std)
    framing = Framing(config.crop_pct, config.interpolation, config.crop_mode == "squash")
    return Card(model, reading=Reading(framing=framing))


def fill(model: nn.Module, blueprint: Blueprint, path: Path, *, assign: bool = False) -> None:
    """Load a file's weights. Only a checkpoint holds those of the normalisation in front."""
    card = card_in(path)
    if blueprint.normalises and not (card and card.model.normalises):
        assert isinstance(model, nn.Sequential)
        model = model[1]
    weights: Mapping[str, Tensor] = read_weights(path)
    if card is None and blueprint.name in ARCHITECTURES:
        weights = matched(weights, model.state_dict(), path)
    put(model, weights, path, assign=assign)


def channels(values: Channels) -> tuple[float, ...] | None:
    return None if values is None else tuple(np.ravel(values).astype(float).tolist())
