"""Opening and saving a model. Code is run only where the user names it."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from defend import plugins
from defend.errors import DefendError, require
from defend.models import stock
from defend.models.blueprint import Blueprint
from defend.storage.card import Card, card_on
from defend.storage.checkpoint import (
    Channels,
    card_in,
    channels,
    fill,
    is_code,
    locate,
    save,
    timm_card,
)
from defend.storage.identity import layers_digest, weights_digest
from defend.storage.layout import MODEL
from defend.storage.weights import read_weights

_HOW = (
    "`defend evaluate file.py:factory --weights {path}`. To compare such a model, give "
    "`defend compare` the folder that this writes, and --factory."
)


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
            f"{path} holds weights, but not their architecture. Name the code that builds it: "
            + _HOW.format(path=path)
        )
    require(
        not plugins.is_plugin(card.model.name),
        f"{path} was built by the code {card.model.name!r}, which is run only if you name it. "
        + _HOW.format(path=path),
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
                f"{source} builds a model with random weights. Give it trained ones: "
                + _HOW.format(path="FILE"),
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
    path = path if path.suffix else path / MODEL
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
