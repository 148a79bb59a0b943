"""`defend reproduce`: run a recipe, and judge its claims."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from defend.backends import ranks
from defend.backends.progress import progress_bar
from defend.commands.output import save, show
from defend.commands.train import Experiment, opened
from defend.papers.claims import Claim
from defend.papers.measures import MEASURES, Figures, Subject
from defend.recipe.job import Job, label
from defend.recipe.recipe import Recipe
from defend.recipe.tables import Table
from defend.reporting import terminal
from defend.reporting.record import Record, finite
from defend.reporting.tracking import tracked
from defend.storage.files import read_json, write_json
from defend.training.loop import fit

_TRIAL_STEPS = 4


def _seconds(experiment: Experiment, job: Job) -> float:
    """How long the job's training takes here, from a few steps on a model that is thrown away."""
    inputs, size = experiment.inputs[job.label], job.train.batch_size
    (x, y), _ = inputs.training()
    few = x[: _TRIAL_STEPS * size], y[: _TRIAL_STEPS * size]
    settings = asdict(replace(job.train, epochs=2, select=None, learning_rate=0.0))
    model, device = inputs.build(fresh=True), experiment.device
    history = fit(model, few, job.objective, seed=0, device=device, progress=False, **settings)
    return history.epochs[-1].seconds * job.train.epochs * len(x) / len(few[0])


def _forecast(experiment: Experiment, jobs: Sequence[Job]) -> list[tuple[str, int, float]]:
    """Each variant with work left: how many models, and the seconds for one."""
    left = [job for job in jobs if not ranks.from_first(experiment.finished, job)]
    return [
        (name, sum(other.name == name for other in left), _seconds(experiment, job))
        for name, job in {job.name: job for job in left}.items()
    ]


def _figures(experiment: Experiment, run: Record, measure: Table, source: str | None) -> Figures:
    """One measure of one model, taken once and then kept beside the model."""
    own = label(run["name"], run["seed"])
    path, key = experiment.out / own / "measures.json", repr(measure | {"source": source})
    kept = read_json(path) if path.exists() else {}
    if key not in kept:
        inputs, model = experiment.inputs[own], experiment.model(own)
        maker = experiment.model(label(source, run["seed"])) if source else model
        mean_image = inputs.training()[0][0].mean(0)
        subject = Subject(model, maker, *inputs.test(), mean_image, run["robust_accuracy"])
        options = dict(measure)
        figures = MEASURES[options.pop("name")](subject, **options)
        kept[key] = {name: finite(value) for name, value in figures.items()}
        write_json(path, kept)
    return {name: math.nan if value is None else value for name, value in kept[key].items()}


def _judged(experiment: Experiment, claim: Claim, runs: list[Record]) -> Record:
    """Over the seeds for which every model of the claim is finished."""
    finished, seeds = {(run["name"], run["seed"]): run for run in runs}, []
    for (name, seed), run in finished.items():
        if name == claim.variant and all((other, seed) in finished for other in claim.variants):
            figures = _figures(experiment, run, claim.measure, claim.source)
            if other := claim.minus or claim.over:
                theirs = _figures(experiment, finished[other, seed], claim.measure, claim.source)
                figures = claim.relative(figures, theirs)
            seeds.append(figures)
    return claim.judged(seeds)


def _conclude(experiment: Experiment, recipe: Recipe) -> None:
    runs, claims = list(filter(None, map(experiment.finished, recipe.jobs))), []
    with progress_bar("claims", len(recipe.claims)) as bar:
        for claim in recipe.claims:
            claims.append(_judged(experiment, claim, runs))
            bar.update()
    out, departures = experiment.out, recipe.departures
    results = save(out, recipe.name, recipe.description, runs, claims=claims, departures=departures)
    if runs:
        config = {"recipe": recipe.name, "variant": "claims", "departures": departures}
        with tracked(out, "claims", config, "reproduce") as tracker:
            tracker.log_claims(claims)
    show(out, results)


def reproduce(
    recipe: Recipe,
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
        ranks.from_first(_conclude, experiment, recipe)
