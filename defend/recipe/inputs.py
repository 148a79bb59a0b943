"""A job's model and data, checked against each other before any long work."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from defend import plugins
from defend.data import splits
from defend.data.held import Held
from defend.data.named import is_named
from defend.data.reading import Reading
from defend.data.sources import has_split
from defend.errors import require
from defend.models.architectures import ON_IMAGES
from defend.models.blueprint import Blueprint
from defend.plugins import file_digest
from defend.recipe.job import Job
from defend.recipe.testing import Loader, fifth, fitted, read, unseen_rows
from defend.storage import checkpoint
from defend.storage.card import Card
from defend.storage.identity import Identity, layers_digest, left_alone
from defend.targets.shapes import shape_for

_READING = ("label", "channels", "class_names")  # the digests of the data stand for these


@dataclass(frozen=True)
class Inputs:
    """A job whose model and data are known to fit each other."""

    job: Job
    card: Card
    train: Held
    validation: Held | None
    test: Held
    digests: dict[str, str]

    def build(self, *, fresh: bool = False) -> nn.Module:
        """The model, with the weights that training starts from unless it is to be `fresh`."""
        return _built(self.job, self.card.model, self.train, fresh=fresh)

    @property
    def identity(self) -> Identity:
        """All that decides the trained weights. How they are measured is not part of it."""
        job, facts = self.job, self.job.resolved()
        probe = facts.pop("evaluate")["eps"]
        facts["data"] = {key: value for key, value in facts["data"].items() if key not in _READING}
        facts |= {"selected_at": probe if job.train.select else None, "sha256": self.digests}
        built_in = {"data": job.data, "model": job.origin, "objective": job.objective}
        return Identity(facts, left_alone(train=job.train, **built_in))


def _built(job: Job, blueprint: Blueprint, data: Held, *, fresh: bool = False) -> nn.Module:
    origin = job.origin
    model = blueprint.build(pretrained=origin.pretrained and not (fresh or origin.weights))
    if origin.weights and not fresh:
        checkpoint.fill(model, blueprint, checkpoint.locate(origin.weights))
    return model.to(data.inputs(slice(1)).dtype)


def _blueprint(job: Job, train: Held, card: Card) -> Blueprint:
    shape, mean, std = tuple(train.inputs(slice(1)).shape[1:]), job.origin.mean, job.origin.std
    if len(shape) == 2 and (job.model in ON_IMAGES or job.model.startswith(plugins.TIMM)):
        shape = (1, *shape)
    if job.model.startswith(plugins.TIMM):
        published = checkpoint.timm_card(job.model).model
        shape, mean, std = (3, *shape[1:]), mean or published.mean, std or published.std
    classes = max(int(train.labels.max()) + 1, len(card.class_names or ()), 2)
    normalisation = map(checkpoint.channels, (mean, std))
    return Blueprint(job.model, shape, classes, job.model_options, *normalisation)


def _divided(job: Job, load: Loader, start: Path | None) -> tuple[Card, Held, Held]:
    """The training and test data. Weights to start from keep their own test examples unseen."""
    data, name = job.data, job.data.test or job.data.name
    reading = data.over(Reading())
    card = Card(Blueprint(job.model), name, job.eps, data.bounds, data.classes, reading=reading)
    train, reading = read(data.name, "train", card, data.shape, load)
    card = replace(card, reading=reading)
    if name != data.name or has_split(name, "test"):
        test, _ = read(name, "test", card, data.shape, load)
        require(
            (is_named(name) and is_named(data.name)) or not splits.repeats(test, train),
            f"Most of the test examples in {name} are also training examples in {data.name}. "
            "Remove them from one of the two, or train on a single file to hold a fifth out.",
        )
        return card, train, test
    earlier = start and checkpoint.card_in(start)
    rows = unseen_rows(train, earlier) if earlier else None
    rows = fifth(train, name) if rows is None else rows
    test = train.part(rows)
    card = replace(card, held_out=True, unseen=splits.fingerprints(test))
    return card, splits.without(train, rows), test


def prepare(job: Job, load: Loader) -> Inputs:
    start = checkpoint.locate(job.origin.weights) if job.origin.weights else None
    card, train, test = _divided(job, load, start)
    count = min(5000, len(train) // 10) if job.data.validation is None else job.data.validation
    require(
        count < len(train),
        f"data.validation = {count} leaves none of the {len(train)} training examples.",
    )
    splits.check_mixed(train.labels, job.data.name)
    blueprint = _blueprint(job, train, card)
    with torch.random.fork_rng([]):
        model = _built(job, blueprint, train)
    if plugins.is_plugin(job.model):
        shape = job.data.shape or shape_for(model, train.inputs(slice(2)))
        blueprint = replace(blueprint, shape=shape)
    card = replace(card, model=blueprint)
    train, test = (fitted(model, part, card, job.data.name) for part in (train, test))
    train, validation = splits.divided(train, count) if count else (train, None)
    digests = job.digests | {"train": train.digest}
    digests |= {"layers": layers_digest(model)} if ":" in job.model else {}
    digests |= {"validation": validation.digest} if validation else {}
    digests |= {"weights": file_digest(start)} if start else {}
    return Inputs(job, card, train, validation, test, digests)
