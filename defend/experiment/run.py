"""What the commands do: train, evaluate, log, and write the output folder."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from defend.attacks.geometry import UNIT, Bounds, check_eps
from defend.data.examples import Batch
from defend.data.sources import NAMES, load_data
from defend.errors import require
from defend.evaluation.evaluate import evaluate
from defend.experiment.folder import REPORT, RESULTS, claim, default_folder
from defend.experiment.recipe import Evaluation, Job, Recipe, data_name
from defend.models.architectures import Blueprint
from defend.reporting import page, terminal
from defend.reporting.record import Record, record_of
from defend.reporting.tracking import Tracker, sync_hint, tracked
from defend.runtime.checks import check_inputs, check_labels, check_model
from defend.runtime.device import choose_device, isolated, seed_generators
from defend.storage import checkpoint
from defend.storage.files import read_json, write_json
from defend.training.loop import fit

Loader = Callable[[str, str], Batch]


def _split(data: Batch, held_out: int) -> tuple[Batch, Batch | None]:
    """Training and validation data. The split is the same for every variant and seed."""
    x, y = data
    if not held_out:
        return data, None
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    train, validation = order[held_out:], order[:held_out]
    return (x[train], y[train]), (x[validation], y[validation])


def _blueprint(job: Job, load: Loader) -> Blueprint:
    """The job's model, once it is known to fit the job's data."""
    (x, y), (test_x, test_y) = load(job.data.name, "train"), load(job.data.name, "test")
    require(
        job.data.validation < len(x),
        f"data.validation = {job.data.validation} leaves none of the {len(x)} training examples.",
    )
    blueprint = Blueprint(
        job.model, tuple(x.shape[1:]), max(int(y.max()) + 1, 2), job.model_options
    )
    check_inputs(test_x, job.objective.bounds)
    check_labels(test_y, len(test_x), check_model(blueprint.build(), test_x[:2]))
    return blueprint


def _measure(model: nn.Module, data: Batch, eps: float, how: Evaluation, bounds: Bounds) -> Record:
    report = evaluate(model, data, eps, n=how.n, effort=how.effort, bounds=bounds, progress=True)
    return record_of(report)


def _train(
    job: Job,
    card: checkpoint.Card,
    data: Batch,
    folder: Path,
    device: torch.device,
    tracker: Tracker,
) -> Record:
    with isolated(device):
        seed_generators(job.seed, device)
        model = card.model.build()
    train, validation = _split(data, job.data.validation)
    history = fit(
        model,
        train,
        job.objective,
        validation=validation,
        probe_eps=job.eps,
        seed=job.seed,
        device=device,
        resume=folder / "state.safetensors",
        on_epoch=tracker.log_epoch,
        progress=job.label,
        **asdict(job.train),
    )
    checkpoint.save(folder / checkpoint.FILE_NAME, model, card)
    write_json(folder / "history.json", asdict(history))
    return {"train_seconds": history.seconds, "history": asdict(history)}


def _run(job: Job, blueprint: Blueprint, load: Loader, out: Path, device: torch.device) -> Record:
    folder = out / job.label
    finished = folder / "evaluation.json"
    if finished.exists() and (folder / checkpoint.FILE_NAME).exists():
        return read_json(finished)
    write_json(folder / "recipe.json", job.resolved())
    card = checkpoint.Card(blueprint, job.data.name, job.eps)
    with tracked(out, job.label, job.resolved(), images=job.data.name in NAMES) as tracker:
        record: Record = {
            "name": job.name,
            "seed": job.seed,
            "checkpoint": f"{job.label}/{checkpoint.FILE_NAME}",
            "data": job.data.name,
        }
        record |= _train(job, card, load(job.data.name, "train"), folder, device, tracker)
        # What is measured is the saved file, as a user will load it.
        model, test = checkpoint.load(folder).to(device), load(job.data.name, "test")
        record |= _measure(model, test, job.eps, job.evaluate, job.objective.bounds)
        write_json(finished, record)
        tracker.log_evaluation(record)
    return record


def _publish(out: Path, title: str, description: str, runs: list[Record]) -> None:
    write_json(out / RESULTS, {"title": title, "runs": runs})
    page.write_report(out / REPORT, title, description, runs)
    terminal.show(runs, [f"Report: {out / REPORT}", *sync_hint(out)])


def train_recipe(recipe: Recipe, out: Path | None, device: str | None) -> None:
    """Run every job of a recipe that is not finished yet, and report on them all."""
    chosen, load = choose_device(device), cache(load_data)
    blueprints = [_blueprint(job, load) for job in recipe.jobs]
    settings = {job.label: job.resolved() for job in recipe.jobs}
    out = out or default_folder(recipe.name, settings)
    with claim(out, settings):
        jobs = zip(recipe.jobs, blueprints, strict=True)
        runs = [_run(job, blueprint, load, out, chosen) for job, blueprint in jobs]
        _publish(out, recipe.name, recipe.description, runs)


def evaluate_checkpoint(
    source: str, data: str | None, how: Evaluation, out: Path | None, device: str | None
) -> None:
    """Evaluate a saved model; by default on the data and at the ε that it was trained for."""
    path = checkpoint.locate(source).resolve()
    model, card = checkpoint.read(path)
    name = path.parent.name if path.name == checkpoint.FILE_NAME else path.stem
    data, eps = data_name(data or card.data), card.eps if how.eps is None else how.eps
    check_eps(eps, UNIT)
    test = load_data(data, "test")
    model.to(choose_device(device))
    config: dict[str, Any] = {
        "variant": name,
        "model": {"name": card.model.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()},
        "data": {"name": data},
        "evaluate": asdict(how) | {"eps": eps},
    }
    out = out or default_folder(f"evaluate-{name}", config)
    with claim(out, {"evaluation": config}):
        record: Record = {
            "name": name,
            "seed": None,
            "checkpoint": Path(os.path.relpath(path, out.resolve())).as_posix(),
            "data": data,
            "train_seconds": None,
        }
        record |= _measure(model, test, eps, how, UNIT)
        with tracked(out, name, config, images=data in NAMES) as tracker:
            tracker.log_evaluation(record)
        _publish(out, name, "", [record])
