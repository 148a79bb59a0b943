"""Checkpoints: a model's weights, with what is needed to rebuild and evaluate it."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from torch import nn

from defend import catalog, plugins
from defend.data.reading import Framing, Reading
from defend.errors import DefendError, require, unknown
from defend.models import factories, stock
from defend.models.blueprint import Blueprint
from defend.storage.card import CARD, Card, card_on
from defend.storage.files import read_header, read_json, write_tensors
from defend.storage.folder import EVALUATION, MANIFEST
from defend.storage.identity import layers_digest, weights_digest
from defend.storage.weights import put, read_weights

FILE_NAME = "model.safetensors"
Channels = float | Sequence[float] | None


def save(path: Path, model: nn.Module, card: Card) -> None:
    write_tensors(path, model.state_dict(), asdict(card))


def code_name(model: nn.Module) -> str:
    """The model's class as a factory. It is only a hint, since `load` runs what the user names."""
    module = sys.modules.get(type(model).__module__)
    file = getattr(module, "__file__", None)
    return f"{file if plugins.is_own(file) else type(model).__module__}:{type(model).__name__}"


def save_model(model: nn.Module, path: str | Path) -> None:
    """Write a checkpoint, with the budget and the bounds that the model was trained with.

    `load` opens it by itself if the model came from `load`, or is an `nn.Sequential` of stock
    layers. Any other needs its class: `load(Net(), weights=path)`.
    """
    path = Path(path).expanduser()
    path = path if path.suffix else path / FILE_NAME
    require(
        path.suffix == ".safetensors", f"A checkpoint's name ends in .safetensors, unlike {path}."
    )
    require(isinstance(model, nn.Module), f"Only an nn.Module can be saved, not {model!r}.")
    require(not path.exists() or card_in(path), f"{path} exists, and defend did not write it.")
    card, layers = card_on(model), stock.described(model)
    same = card and vars(model).get("training_layers") == layers_digest(model)
    if not (card and same):
        made = Blueprint(stock.NAME, options=layers) if layers else Blueprint(code_name(model))
        card = replace(card, model=made) if card else Card(made)
    notes = {"eps": "training_eps", "bounds": "training_bounds"}
    noted = {key: vars(model)[note] for key, note in notes.items() if note in vars(model)}
    save(path, model, replace(card, **noted))


def is_code(source: str | Path) -> bool:
    """Whether `source` names a factory or a timm model, and not a file."""
    named = isinstance(source, str) and not Path(source).exists()
    return named and (plugins.is_plugin(str(source)) or str(source).startswith(plugins.TIMM))


def locate_all(source: str | Path) -> list[Path]:
    """The files that a folder, a file name or a shipped name stands for, in that order."""
    shipped, path = catalog.checkpoints(), Path(source).expanduser()
    found = sorted([*path.glob(FILE_NAME), *path.glob(f"*/{FILE_NAME}")]) if path.is_dir() else []
    if source in shipped and not (found or path.is_file() or (path / MANIFEST).exists()):
        return [shipped[str(source)]]
    if path.is_dir():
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
    put(model, read_weights(path), path, assign=assign)


def channels(values: Channels) -> tuple[float, ...] | None:
    return None if values is None else tuple(np.ravel(values).astype(float).tolist())


def _chosen_card(source: str | Path, path: Path | None) -> Card:
    """A file says which factory made it, but only one that the user names is ever run."""
    card = card_in(path) if path else None
    if is_code(source):
        name = plugins.absolute(str(source))
        if card:
            return replace(card, model=replace(card.model, name=name))
        return Card(Blueprint(name)) if plugins.is_plugin(name) else timm_card(name)
    if card is None:
        read_weights(locate(source))
        raise DefendError(
            f"{path} holds weights, but not their architecture. Name that as the model, and this "
            f"file as its weights: file.py:factory --weights {path}"
        )
    require(
        not plugins.is_plugin(card.model.name),
        f"{path} was built by the code {card.model.name!r}, which is run only if you name it. "
        f"Give that as the model, with --weights {path}",
    )
    return card


def _handed_over(model: nn.Module, card: Card, path: Path | None) -> nn.Module:
    card.attach(model)
    vars(model)["training_layers"] = layers_digest(model)
    if path:  # so that fine-tuning other weights is another job
        vars(model)["training_start"] = weights_digest(model)
    return model.eval()


def read(
    source: str | Path,
    weights: str | Path | None = None,
    mean: Channels = None,
    std: Channels = None,
    options: Mapping[str, Any] | None = None,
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
    if options:
        require(
            plugins.is_plugin(card.model.name),
            f"{source} is not a factory, so it takes no arguments.",
        )
        card = replace(card, model=replace(card.model, options={**card.model.options, **options}))
    # Built without storage, so a header that claims absurd sizes allocates nothing.
    built_in = ":" not in card.model.name
    with torch.random.fork_rng([]), torch.device("meta") if built_in else nullcontext():
        model = card.model.build(pretrained=path is None)
    if path:
        fill(model, card.model, path, assign=built_in)
    return _handed_over(model, card, path), card


def read_trained(
    source: str | Path,
    weights: str | Path | None,
    mean: Channels,
    std: Channels,
    options: Mapping[str, Any] | None,
) -> tuple[nn.Module, Card]:
    """As `read`, but a factory that is given no weights must load its own."""
    model, card = read(source, weights, mean, std, options)
    if plugins.is_plugin(card.model.name) and not weights:
        with torch.random.fork_rng([]):
            torch.rand((), device="cpu")  # so that random weights come out otherwise
            require(
                weights_digest(card.model.build()) == weights_digest(model),
                f"{source} builds a model with random weights. Give trained ones with --weights.",
            )
    return model, card


def load(
    source: str | Path | nn.Module,
    *,
    weights: str | Path | None = None,
    mean: Channels = None,
    std: Channels = None,
    **options: Any,
) -> nn.Module:
    """A float32 model on the CPU, in eval mode.

    `source` is a shipped name, a run folder or a checkpoint; or else `module:factory`,
    `file.py:factory` or `timm:NAME`, with the file of its `weights` and the `mean` and `std` that
    its inputs were normalised with. `options` are the factory's arguments. `source` can also be a
    module of your own, which is filled with the `weights`.

    Your module comes back as it is; with a normalisation, as the second of two layers.
    """
    if not isinstance(source, nn.Module):
        return read(source, weights, mean, std, options)[0].float().cpu()
    require(weights and not options, "A module needs weights= to load, and takes no arguments.")
    path, name = locate(weights or ""), code_name(source)
    card = card_in(path) or Card(Blueprint(name, mean=channels(mean), std=channels(std)))
    fill(model := card.model.normalised(source), card.model, path)
    return _handed_over(model, card, path).float().cpu()
