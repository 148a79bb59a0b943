"""`defend evaluate`: measure a model that is already trained, or each in a folder."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from defend.commands.live import followed
from defend.commands.output import FILES, save, show
from defend.commands.subject import Measurement, ModelChoice, code_of, relative
from defend.data.named import is_named
from defend.data.sources import data_name
from defend.plugins import file_digest
from defend.recipe import tables
from defend.recipe.job import Evaluation
from defend.recipe.testing import ReadingChoice, test_sets
from defend.reporting.tracking import Session
from defend.storage.files import Record, read_json
from defend.storage.folder import default_folder
from defend.storage.identity import Identity, left_alone, weights_digest
from defend.storage.layout import MANIFEST, RECIPE
from defend.targets.defaults import trained_threat
from defend.threats.box import Box
from defend.threats.budgets import threat_of


@dataclass(frozen=True)
class _Task:
    choice: ModelChoice
    measurement: Measurement
    config: Record


def _task(
    choice: ModelChoice,
    data: str | None,
    reading: ReadingChoice,
    bounds: str | None,
    how: Evaluation,
    device: str | None,
) -> _Task:
    (model, card), file = choice.read(), choice.file
    ends = card.bounds if bounds is None else tables.bounds(bounds, "--bounds")
    card = replace(card, bounds=ends, reading=reading.over(card.reading))
    eps = trained_threat(model, Box.of(ends)) if how.eps is None else how.eps
    how = replace(how, eps=threat_of(eps, ends).spec)
    data, [(test, card)] = test_sets([(model, card)], data and data_name(data))
    weights, made = file_digest(file) if file else weights_digest(model), card.model
    config = {
        "variant": choice.name,
        "model": {"name": made.name, "mean": made.mean, "std": made.std}
        | ({"options": choice.options} if choice.options else {}),
        "data": {"name": data, "bounds": card.bounds},
        "evaluate": asdict(how),
        "sha256": code_of(model, card) | how.digests | {"weights": weights, "test": test.digest},
    }
    return _Task(choice, Measurement(model, card, test, how, device), config)


def _record(task: _Task, reading: ReadingChoice, out: Path, session: Session) -> Record:
    name, file, config = task.choice.name, task.choice.file, task.config
    record: Record = {
        "name": name,
        "seed": None,
        "checkpoint": relative(file, out),
        "data": config["data"]["name"],
        "reading": asdict(reading),
        "train_seconds": None,
        "model": config["model"],
        "weights_sha256": config["sha256"]["weights"],
    } | task.measurement.take()
    # The seeds of one experiment are taken together.
    if file and file.with_name(RECIPE).exists() and (file.parent.parent / MANIFEST).exists():
        recipe = read_json(file.with_name(RECIPE))
        record |= {"method": recipe["variant"], "seed": recipe["seed"]}
    with session.run(name, config, "evaluate", resume=False) as tracker:
        tracker.log_run(record, file, own_data=not is_named(record["data"]))
    return record


def assess(
    choice: ModelChoice,
    data: str | None,
    reading: ReadingChoice,
    bounds: str | None,
    how: Evaluation,
    command: str,
    out: Path | None,
    device: str | None,
    upload: Collection[str],
) -> None:
    """By default on the data and against the threat that each model was trained for."""
    tasks = [_task(each, data, reading, bounds, how, device) for each in choice.each()]
    title = (
        tasks[0].choice.name
        if len(tasks) == 1
        else Path(choice.weights or choice.source).resolve().name
    )
    parts = {
        f"evaluation {i + 1}" if i else "evaluation": Identity(
            task.config, left_alone(evaluate=how)
        )
        for i, task in enumerate(tasks)
    }
    out = out or default_folder(f"evaluate-{title}", parts)
    with followed(out, parts, FILES):
        session = Session(out, upload, runs=len(tasks))
        runs = [_record(task, reading, out, session) for task in tasks]
        results = save(out, title, "", runs, command=command)
        session.report_to_sweep(title, runs)
        show(out, results)
