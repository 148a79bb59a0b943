"""`defend evaluate`: measure a model that is already trained."""

import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch import nn

from defend.attacks.geometry import check_eps
from defend.audit.evaluate import DEFAULT_EPS
from defend.backends.device import choose_device
from defend.commands.output import measure, save, show
from defend.data.named import is_named
from defend.errors import DefendError
from defend.recipe.inputs import code_digest, digest, file_digest, test_set
from defend.recipe.job import Evaluation, check_bounds
from defend.recipe.tables import number
from defend.reporting.record import Record
from defend.reporting.tracking import tracked
from defend.storage import checkpoint
from defend.storage.checkpoint import Card
from defend.storage.folder import claim, default_folder


def numbers(text: str | None, name: str) -> list[float] | None:
    """`0.5,0.4,0.4`, with or without brackets."""
    return None if text is None else [number(n, name) for n in text.strip("[]()").split(",")]


@dataclass(frozen=True)
class ModelChoice:
    """A model as the command line names it."""

    source: str
    weights: str | None = None
    mean: str | None = None
    std: str | None = None

    def read(self) -> tuple[nn.Module, Card]:
        mean, std = numbers(self.mean, "--mean"), numbers(self.std, "--std")
        return checkpoint.read(self.source, self.weights, mean, std)

    @property
    def file(self) -> Path | None:
        source = self.weights if checkpoint.is_code(self.source) else self.source
        return checkpoint.locate(source).resolve() if source else None

    @property
    def name(self) -> str:
        if self.file is None:
            return self.source.rpartition(":")[2]
        return self.file.parent.name if self.file.name == checkpoint.FILE_NAME else self.file.stem


def relative(path: Path | None, out: Path) -> str | None:
    return None if path is None else Path(os.path.relpath(path, out.resolve())).as_posix()


def _with_bounds(card: Card, text: str | None) -> Card:
    if text is None:
        return card
    ends = None if text.lower() == "none" else numbers(text, "--bounds")
    if ends is not None and len(ends) != 2:
        raise DefendError(f"--bounds is LOW,HIGH or none, not {text!r}.")
    card = replace(card, bounds=None if ends is None else (ends[0], ends[1]))
    check_bounds(card.bounds)
    return card


def assess(
    choice: ModelChoice,
    data: str | None,
    bounds: str | None,
    how: Evaluation,
    out: Path | None,
    device: str | None,
    upload: Collection[str],
) -> None:
    """By default on the data and at the ε that the model was trained for."""
    (model, card), file = choice.read(), choice.file
    card = _with_bounds(card, bounds)
    eps = card.eps if how.eps is None else how.eps
    how = replace(how, eps=DEFAULT_EPS if eps is None else eps)
    check_eps(how.eps or 0, card.bounds)
    data, test = test_set(model.to(choose_device(device)), card, data)
    weights = file and file_digest(file)
    config: Record = {
        "variant": choice.name,
        "model": {"name": card.model.name, "mean": card.model.mean, "std": card.model.std},
        "data": {"name": data, "bounds": card.bounds},
        "evaluate": asdict(how),
        "sha256": code_digest(card.model.name) | {"weights": weights, "test": digest(test)},
    }
    out = out or default_folder(f"evaluate-{choice.name}", config)
    with claim(out, {"evaluation": config}):
        record: Record = {
            "name": choice.name,
            "seed": None,
            "checkpoint": relative(file, out),
            "data": data,
            "train_seconds": None,
            "model": config["model"],
            "weights_sha256": weights,
        } | measure(model, test, how, card.bounds)
        results = save(out, choice.name, "", [record])
        with tracked(out, choice.name, config, "evaluate") as tracker:
            tracker.log_evaluation(record, images=is_named(data) or "images" in upload)
            if file and "weights" in upload:
                tracker.log_weights(file)
        show(out, results)
