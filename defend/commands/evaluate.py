"""`defend evaluate`: measure a model that is already trained."""

from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from defend.backends.backend import Backend
from defend.commands.output import FILES, save, show
from defend.commands.subject import Measurement, ModelChoice, code_of, relative
from defend.data.named import is_named
from defend.data.sources import data_name
from defend.recipe import tables
from defend.recipe.job import Evaluation
from defend.recipe.testing import ReadingChoice, test_sets
from defend.reporting.record import Record
from defend.reporting.tracking import tracked
from defend.storage.folder import claim, default_folder
from defend.storage.identity import Identity, file_digest, left_alone, weights_digest
from defend.threats.budgets import threat_of, usual_budget


def assess(
    choice: ModelChoice,
    data: str | None,
    reading: ReadingChoice,
    bounds: str | None,
    how: Evaluation,
    out: Path | None,
    device: str | None,
    upload: Collection[str],
) -> None:
    """By default on the data and at the ε that the model was trained for."""
    (model, card), file = choice.read(), choice.file
    ends = card.bounds if bounds is None else tables.bounds(bounds, "--bounds")
    card = replace(card, bounds=ends, reading=reading.over(card.reading))
    eps = (card.eps or usual_budget(ends)) if how.eps is None else how.eps
    how = replace(how, eps=threat_of(eps, ends).spec)
    model.to(Backend.choose(device).device)
    data, [(test, card)] = test_sets([(model, card)], data and data_name(data))
    weights = file_digest(file) if file else weights_digest(model)
    config: Record = {
        "variant": choice.name,
        "model": {"name": card.model.name, "mean": card.model.mean, "std": card.model.std},
        "data": {"name": data, "bounds": card.bounds},
        "evaluate": asdict(how),
        "sha256": code_of(model, card) | {"weights": weights, "test": test.digest},
    }
    parts = {"evaluation": Identity(config, left_alone(evaluate=how))}
    out = out or default_folder(f"evaluate-{choice.name}", parts)
    with claim(out, parts, FILES):
        record: Record = {
            "name": choice.name,
            "seed": None,
            "checkpoint": relative(file, out),
            "data": data,
            "reading": asdict(reading),
            "train_seconds": None,
            "model": config["model"],
            "weights_sha256": weights,
        } | Measurement(model, card, test, how).take()
        results = save(out, choice.name, "", [record])
        with tracked(out, choice.name, config, "evaluate") as tracker:
            tracker.log_evaluation(record, images=is_named(data) or "images" in upload)
            if file and "weights" in upload:
                tracker.log_weights(file)
        show(out, results)
