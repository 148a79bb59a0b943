"""`defend reproduce`: run a recipe, and judge its claims."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from defend.backends import ranks
from defend.backends.progress import progress_bar
from defend.commands.judging import Judge
from defend.commands.output import save, show
from defend.commands.train import Experiment, opened
from defend.data.splits import sample
from defend.recipe.job import Job
from defend.recipe.recipe import Recipe
from defend.reporting import summary, terminal
from defend.storage.files import Record, as_json
from defend.storage.folder import publish
from defend.storage.layout import CLAIMS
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
    left = [job for job in jobs if job.trains and not experiment.trained(job)]
    return [
        (name, sum(other.name == name for other in left), _seconds(experiment, job))
        for name, job in {job.name: job for job in left}.items()
    ]


def _briefly(results: Record) -> Record:
    """The claims and each run's headline figures: small enough to keep under version control."""
    keys = ["name", "seed", "n", "effort", "train_seconds", "weights_sha256"]
    keys += [f"{name}_accuracy" for name in summary.ACCURACIES]
    machines = (summary.machine(run["environment"]) for run in results["runs"])
    return {key: results[key] for key in ("title", "command", "departures", "claims")} | {
        "measured_on": list(dict.fromkeys(machines)),
        "runs": [{key: run[key] for key in keys} for run in results["runs"]],
    }


def _conclude(experiment: Experiment, recipe: Recipe, command: str) -> None:
    runs, claims = [experiment.run(job) for job in recipe.jobs if experiment.trained(job)], []
    judge, out, departures = Judge(experiment, runs), experiment.out, recipe.departures
    with progress_bar("claims", len(recipe.claims)) as bar:
        for claim in recipe.claims:
            claims.append(judge.judged(claim) | {"altered": recipe.altered})
            bar.update()
    drawn = [(d.name, d.caption, figure) for d in recipe.drawings if (figure := judge.drawn(d))]
    more = {"command": command, "claims": claims, "departures": departures}
    results = save(out, recipe.name, recipe.description, runs, drawn, **more)
    publish(out, {CLAIMS: as_json(_briefly(results))})
    if runs:
        config = {"recipe": recipe.name, "variant": "claims", "departures": departures}
        with experiment.session.run("claims", config, "reproduce", resume=True) as tracker:
            tracker.log_claims(claims)
        experiment.session.report_to_sweep(recipe.name, runs)
    show(out, results)


def reproduce(
    recipe: Recipe,
    jobs: Sequence[Job],
    command: str,
    plan: bool,
    out: Path | None,
    device: str | None,
    upload: Collection[str],
) -> None:
    """Train these of the recipe's jobs, or with `plan` none; and judge all that is finished."""
    with opened(recipe, out, device, upload) as experiment:
        ranks.from_first(terminal.show_forecast, _forecast(experiment, jobs))
        for job in () if plan else jobs:
            experiment.run(job)
        ranks.from_first(_conclude, experiment, recipe, command)
