"""`defend train`: train, evaluate and log each job of a recipe that is not finished yet."""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from torch import nn

from defend.backends.backend import Backend
from defend.backends.ranks import from_first, rank
from defend.claims.measures import fgsm_at_90, papers_deepfool
from defend.commands.live import Live, followed
from defend.commands.output import FILES, save, show
from defend.commands.subject import Measurement
from defend.data.held import Held
from defend.data.named import is_named
from defend.data.sources import read_data
from defend.errors import TrainingError
from defend.plugins import file_digest
from defend.recipe.inputs import Inputs, prepare
from defend.recipe.job import Job, label
from defend.recipe.recipe import Recipe
from defend.reporting.survey import saved_epochs
from defend.reporting.tracker import Tracker
from defend.reporting.tracking import Session
from defend.storage import checkpoint
from defend.storage.files import Record, read_json, write_json
from defend.storage.folder import adopt_finished, default_folder
from defend.storage.identity import digest
from defend.storage.layout import EVALUATION, FAILURE, HISTORY, MODEL, RECIPE, REPORT, STATE
from defend.storage.weights import put, read_weights
from defend.training.history import Epoch
from defend.training.loop import Extras, train

_SECTIONS = ("data", "model", "objective", "train", "evaluate")


def _attacked(model: nn.Module, data: Held, attack: str) -> Held:
    """The fixed perturbed training set of the DeepFool paper's fine-tuning."""
    x, y = data.tensors()
    change = papers_deepfool(model, x) if attack == "deepfool" else fgsm_at_90(model, x, y)[0]
    return Held(x + change.nan_to_num_(0.0), y, made_from=digest([data.digest, attack]))


def _earlier(folder: Path, keys: list[str] | None) -> Path:
    return folder / "measured" / f"{digest(keys)[:16] if keys else 'format-1'}.json"


def _keep(folder: Path, record: Record) -> None:
    """Make `record` the run's evaluation. One that was made in another way is kept beside it."""
    if (folder / EVALUATION).exists():
        old = read_json(folder / EVALUATION)
        if (key := old.get("identity")) == record["identity"]:
            return
        write_json(_earlier(folder, key), old)
    write_json(folder / EVALUATION, record)


@dataclass(frozen=True)
class Experiment:
    """A recipe's jobs in their output folder. Only rank 0 touches the files."""

    name: str
    inputs: dict[str, Inputs]  # by label
    out: Path
    backend: Backend
    live: Live
    session: Session

    def trained(self, job: Job) -> bool:
        files = (self.out / job.label / name for name in (HISTORY, MODEL))
        return from_first(all, map(Path.exists, files))

    def model(self, label: str) -> nn.Module:
        """A trained model, from its saved file as a user will load it."""
        path = self.out / label / MODEL
        with self.backend.isolated():
            model = self.inputs[label].build(fresh=True)
        put(model, from_first(read_weights, path), path)
        return model.to(self.backend.device).eval()

    def _train(self, job: Job, tracker: Tracker) -> None:
        inputs, folder, objective = self.inputs[job.label], self.out / job.label, job.objective
        with self.backend.isolated():
            self.backend.seed(job.seed)
            model = inputs.build()
        if start := job.origin.start:
            put(model, self.model(label(start, job.seed)).state_dict(), self.out / start)
        if not job.trains:
            from_first(checkpoint.save, folder / MODEL, model, inputs.card)
            from_first(write_json, folder / HISTORY, {"epochs": []})
            return
        data = inputs.train
        if job.data.attack:
            data = _attacked(model.to(self.backend.device), data, job.data.attack)
            objective = replace(objective, bounds=None)

        def on_epoch(epoch: Epoch) -> None:
            tracker.log_epoch(vars(epoch))
            self.live.update_if_cheap()

        extras = Extras(
            validation=inputs.validation,
            probe_eps=job.eps,
            seed=job.seed,
            device=self.backend.device,
            resume=folder / STATE,
            on_epoch=on_epoch,
            progress=job.label,
        )
        try:
            history = train(model, data, objective, job.train, extras)
        except TrainingError as error:
            if rank() == 0:
                write_json(folder / FAILURE, {"reason": str(error)})
            raise
        from_first(checkpoint.save, folder / MODEL, model, inputs.card)
        from_first(write_json, folder / HISTORY, asdict(history))

    def _measurement(self, job: Job) -> Measurement:
        inputs, how = self.inputs[job.label], replace(job.evaluate, eps=job.eps)
        return Measurement(
            self.model(job.label), inputs.card, inputs.test, how, self.backend.device
        )

    def _stored(self, job: Job) -> Record | None:
        """The job's evaluation, if it was made of these weights in the way that is asked for."""
        if not self.trained(job):
            return None
        folder, wanted = self.out / job.label, self._measurement(job)
        return from_first(
            wanted.stored, [folder / EVALUATION, _earlier(folder, [wanted.key, wanted.attacks_key])]
        )

    def _finish(self, job: Job, config: Record, tracker: Tracker) -> Record:
        folder = self.out / job.label
        if not self.live.shown and rank() == 0:
            print(f"Follow it in {self.out / REPORT}", file=sys.stderr)
        if not self.trained(job):
            from_first((folder / FAILURE).unlink, True)
            self.live.update()
            self._train(job, tracker)
        self.live.update()
        history, start = from_first(read_json, folder / HISTORY), time.perf_counter()
        measured = self._measurement(job).take()
        return {
            "name": job.name,
            "variant": job.variant,
            "grid": job.point,
            "seed": job.seed,
            "checkpoint": f"{job.label}/{MODEL}",
            "data": str(self.inputs[job.label].card.data),
            "settings": {key: config[key] for key in _SECTIONS},
            "train_seconds": sum(epoch["seconds"] for epoch in history["epochs"]) or None,
            "evaluate_seconds": time.perf_counter() - start,
            **({"history": history} if job.trains else {}),
            "weights_sha256": from_first(file_digest, folder / MODEL),
        } | measured

    def run(self, job: Job) -> Record:
        """Train and measure the job, as far as that has not been done."""
        inputs, folder = self.inputs[job.label], self.out / job.label
        config = {"recipe": self.name} | job.resolved() | {"sha256": inputs.digests}
        from_first(write_json, folder / RECIPE, config)
        if (record := self._stored(job)) and not self.session.is_sweep_point:
            from_first(_keep, folder, record)
            return record
        # A W&B run holds one measurement, so only a job that has had none goes on in its run.
        resume = not from_first((folder / EVALUATION).exists)
        logged = config | {"grid": job.point}
        with self.session.run(job.label, logged, "train", resume=resume) as tracker:
            if tracker.is_new:
                for epoch in saved_epochs(folder):
                    tracker.log_epoch(epoch)
            record = record or self._finish(job, config, tracker)
            from_first(_keep, folder, record)
            tracker.log_run(record, folder / MODEL, own_data=not is_named(record["data"]))
        return record


@contextmanager
def opened(
    recipe: Recipe, out: Path | None, device: str | None, upload: Collection[str]
) -> Iterator[Experiment]:
    """Check every job, and then hold the output folder."""
    load = cache(read_data)
    variants = {job.name: job for job in recipe.jobs}
    prepared = {name: prepare(job, load) for name, job in variants.items()}
    inputs = {job.label: replace(prepared[job.name], job=job) for job in recipe.jobs}
    dtypes = (given.train.inputs(slice(1)).dtype for given in prepared.values())
    chosen = Backend.choose(device, None, *dtypes)
    parts = {label: given.identity for label, given in inputs.items()}
    named, out = out, out or from_first(default_folder, recipe.name, parts)
    with followed(out, parts, FILES) as live:
        if not named:
            from_first(adopt_finished, out, parts)
        session = Session(out, upload, runs=len(parts))
        yield Experiment(recipe.name, inputs, out, chosen, live, session)


def train_recipe(
    recipe: Recipe, command: str, out: Path | None, device: str | None, upload: Collection[str]
) -> None:
    with opened(recipe, out, device, upload) as experiment:
        runs, out = [experiment.run(job) for job in recipe.jobs], experiment.out
        results = save(out, recipe.name, recipe.description, runs, command=command)
        experiment.session.report_to_sweep(recipe.name, runs)
        show(out, results, f"In Python: defend.load({(out / recipe.jobs[-1].label).as_posix()!r})")
