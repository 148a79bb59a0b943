"""The data that a model is trained and tested on, checked against it before any long work."""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from defend.backends.checks import check_inputs, check_labels, check_model
from defend.data.examples import Batch
from defend.data.named import is_named
from defend.data.shapes import reshaped, shape_for
from defend.data.sources import has_split, load_data
from defend.errors import DefendError, require
from defend.models import factories
from defend.models.architectures import Shape
from defend.models.blueprint import Blueprint
from defend.recipe.job import Job, data_name
from defend.recipe.tables import Table
from defend.storage import checkpoint
from defend.storage.checkpoint import Card

Loader = Callable[..., Batch]


def digest(data: Batch) -> str:
    x, y = (tensor.contiguous().numpy().data for tensor in data)
    hashed = hashlib.sha256(x)
    hashed.update(y)
    return hashed.hexdigest()


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def code_digest(name: str) -> dict[str, str]:
    """Of the file that holds a factory, so that an edited model never reuses old results."""
    file = factories.is_factory(name) and inspect.getsourcefile(factories.module_of(name))
    return {"code": file_digest(Path(file))} if file else {}


def _divided(data: Batch, count: int) -> tuple[Batch, Batch]:
    """The rest, and `count` examples held out of it: the same ones for every variant and seed."""
    x, y = data
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")
    rest, held = order[count:], order[:count]
    return (x[rest], y[rest]), (x[held], y[held])


def _read(load: Loader, name: str, split: str, card: Card, shape: Shape | None) -> Batch:
    held_out = card.held_out and name == card.data
    x, y = load(name, "train" if held_out else split, shape=shape, bounds=card.bounds)
    try:
        check_inputs(x, card.bounds)
    except DefendError as error:
        raise DefendError(f"{name}: {error}") from error
    if card.classes:
        rows, y = (y[:, None] == y.new_tensor(card.classes)).nonzero().unbind(1)
        require(len(y.unique()) == len(card.classes), f"{name} lacks a class of {card.classes}.")
        x = x[rows]
    if not held_out:
        return x, y
    require(len(x) >= 5, f"{name} has {len(x)} examples, too few to hold a test set out of.")
    return _divided((x, y), len(x) // 5)[split == "test"]


def _fitted(model: nn.Module, data: Batch, shape: Shape) -> Batch:
    x, y = data
    x = reshaped(x, shape or shape_for(model, x))
    check_labels(y, len(x), check_model(model, x[:2]))
    return x, y


def test_set(model: nn.Module, card: Card, data: str | None) -> tuple[str, Batch]:
    """The named test data, or else the model's own, in the shape that the model takes."""
    name = data or card.data
    if name is None:
        raise DefendError("The model does not say what data it is for. Name some with --data.")
    name, shape = data_name(name), card.model.shape
    return name, _fitted(model, _read(load_data, name, "test", card, shape or None), shape)


@dataclass(frozen=True)
class Inputs:
    """A job whose model and data are known to fit each other."""

    job: Job
    card: Card
    load: Loader
    dtype: torch.dtype

    def _part(self, name: str, split: str) -> Batch:
        x, y = _read(self.load, name, split, self.card, self.job.data.shape)
        return reshaped(x, self.card.model.shape), y

    def test(self) -> Batch:
        return self._part(str(self.card.data), "test")

    def training(self) -> tuple[Batch, Batch | None]:
        """The training data, and the validation data that is held out of it."""
        data, count = self._part(self.job.data.name, "train"), self.job.data.validation
        count = min(5000, len(data[0]) // 10) if count is None else count
        return _divided(data, count) if count else (data, None)

    def build(self, *, fresh: bool = False) -> nn.Module:
        """The model, with the weights that training starts from unless it is to be `fresh`."""
        origin, blueprint = self.job.origin, self.card.model
        model = blueprint.build(pretrained=origin.pretrained and not (fresh or origin.weights))
        if origin.weights and not fresh:
            checkpoint.fill(model, blueprint, checkpoint.locate(origin.weights))
        return model.to(self.dtype)

    def settings(self) -> Table:
        """All that decides the result, the content of the user's own files included."""
        job, digests = self.job, code_digest(self.job.model)
        if not (is_named(job.data.name) and is_named(str(self.card.data))):
            digests |= {"train": digest(self.training()[0]), "test": digest(self.test())}
        if job.origin.weights:
            digests["weights"] = file_digest(checkpoint.locate(job.origin.weights))
        return job.resolved() | {"sha256": digests}


def prepare(job: Job, load: Loader) -> Inputs:
    data, origin = job.data, job.origin
    test = data.test or data.name
    held_out = test == data.name and not has_split(test, "test")
    card = Card(Blueprint(job.model), test, job.eps, data.bounds, data.classes, held_out)
    x, y = _read(load, data.name, "train", card, data.shape)
    require(
        (data.validation or 0) < len(x),
        f"data.validation = {data.validation} leaves none of the {len(x)} training examples.",
    )
    shape, mean, std = tuple(x.shape[1:]), origin.mean, origin.std
    if job.model.startswith(factories.TIMM):
        facts = factories.timm_facts(job.model)
        shape, mean, std = (3, *shape[1:]), mean or facts["mean"], std or facts["std"]
    classes, normalisation = max(int(y.max()) + 1, 2), map(checkpoint.channels, (mean, std))
    blueprint = Blueprint(job.model, shape, classes, job.model_options, *normalisation)
    model = Inputs(job, replace(card, model=blueprint), load, x.dtype).build()
    if factories.is_factory(job.model):
        blueprint = replace(blueprint, shape=data.shape or shape_for(model, x))
    for part in (x, y), _read(load, test, "test", card, data.shape):
        _fitted(model, part, blueprint.shape)
    return Inputs(job, replace(card, model=blueprint), load, x.dtype)
