"""`defend reproduce`: run a recipe, and judge its claims."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from defend.backends import ranks
from defend.backends.progress import progress_bar
from defend.commands.output import save, show
from defend.commands.train import Experiment, opened
from defend.data.splits import sample
from defend.papers.claims import Claim
from defend.papers.measures import Figures, Subject
from defend.plugins import digests
from defend.recipe import choices
from defend.recipe.job import Job, label
from defend.recipe.recipe import Recipe
from defend.recipe.tables import Table
from defend.reporting import terminal
from defend.reporting.record import finite
from defend.storage.files import Record, read_json, write_json
from defend.storage.identity import described, digest
from defend.training.loop import Extras, train

_TRIAL_STEPS = 4


def _seconds(experiment: Experiment, job: Job) -> float:
    """How long the job's training takes here, from a few steps on a model that is thrown away."""
    inputs, size = experiment.inputs[job.label], job.train.batch_size
    few = inputs.train.part(sample(len(inputs.train), _TRIAL_STEPS * size))
    plan = replace(job.train, epochs=2, select=None, patience=None, learning_rate=0.0)
    extras = Extras(seed=0, device=experiment.backend.device, progress=False)
    history = train(inputs.build(fresh=True), few, job.objective, plan, extras)
    return history.epochs[-1].seconds * job.train.epochs * len(inputs.train) / len(few)


def _forecast(experiment: Experiment, jobs: Sequence[Job]) -> list[tuple[str, int, float]]:
    """Each variant with work left: how many models, and the seconds for one."""
    left = [job for job in jobs if not experiment.trained(job)]
    return [
        (name, sum(other.name == name for other in left), _seconds(experiment, job))
        for name, job in {job.name: job for job in left}.items()
    ]


def _figures(experiment: Experiment, run: Record, measure: Table, maker: Record | None) -> Figures:
    """One measure of one model, taken once and then kept beside the model."""
    own = label(run["name"], run["seed"])
    path, key = (
        experiment.out / own / "measures.json",
        digest(
            [
                described(measure),
                digests(measure["name"]),
                run["identity"],
                run["robust_accuracy"],
                maker and maker["identity"],
            ]
        ),
    )
    kept = read_json(path) if path.exists() else {}
    if key not in kept:
        inputs, model = experiment.inputs[own], experiment.model(own)
        source = experiment.model(label(maker["name"], maker["seed"])) if maker else model
        mean_image = torch.stack([x.sum(0) for x in inputs.train.chunks()]).sum(0) / len(
            inputs.train
        )
        subject = Subject(model, source, *inputs.test.tensors(), mean_image, run["robust_accuracy"])
        figures = choices.measure(measure)[1](subject)
        kept[key] = {name: finite(value) for name, value in figures.items()}
        write_json(path, kept)
    return {name: math.nan if value is None else value for name, value in kept[key].items()}


def _judged(experiment: Experiment, claim: Claim, runs: list[Record]) -> Record:
    """Over the seeds for which every model of the claim is finished."""
    finished, seeds = {(run["name"], run["seed"]): run for run in runs}, []
    for (name, seed), run in finished.items():
        if name == claim.variant and all((other, seed) in finished for other in claim.variants):
            maker = finished.get((claim.source, seed))
            figures = _figures(experiment, run, claim.measure, maker)
            if other := claim.minus or claim.over:
                theirs = _figures(experiment, finished[other, seed], claim.measure, maker)
                figures = claim.relative(figures, theirs)
            seeds.append(figures)
    return claim.judged(seeds)


def _conclude(experiment: Experiment, recipe: Recipe, command: str) -> None:
    runs, claims = [experiment.run(job) for job in recipe.jobs if experiment.trained(job)], []
    with progress_bar("claims", len(recipe.claims)) as bar:
        for claim in recipe.claims:
            claims.append(_judged(experiment, claim, runs))
            bar.update()
    out, departures = experiment.out, recipe.departures
    more = {"command": command, "claims": claims, "departures": departures}
    results = save(out, recipe.name, recipe.description, runs, **more)
    if runs:
        config = {"recipe": recipe.name, "variant": "claims", "departures": departures}
        with experiment.session.run("claims", config, "reproduce", resume=True) as tracker:
            tracker.log_claims(claims)
        experiment.session.report_to_sweep(recipe.name, runs)
    show(out, results)


def reproduce(
    recipe: Recipe,
    command: str,
    only: Sequence[str],
    plan: bool,
    out: Path | None,
    device: str | None,
    upload: Collection[str],
) -> None:
    """Train the variants in `only`, or all. A `plan` trains none, and judges what is finished."""
    jobs = recipe.part(only)
    with opened(recipe, out, device, upload) as experiment:
        ranks.from_first(terminal.show_forecast, _forecast(experiment, jobs))
        for job in () if plan else jobs:
            experiment.run(job)
        ranks.from_first(_conclude, experiment, recipe, command)
