"""`defend train`: train, evaluate and log each job of a recipe that is not finished yet."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from torch import nn

from defend.backends.backend import Backend
from defend.backends.ranks import from_first
from defend.commands.output import FILES, save, show
from defend.commands.subject import Measurement
from defend.data.held import Held
from defend.data.named import is_named
from defend.data.sources import read_data
from defend.papers.measures import fgsm_at_90, papers_deepfool
from defend.plugins import file_digest
from defend.recipe.inputs import Inputs, prepare
from defend.recipe.job import Job, label
from defend.recipe.recipe import Recipe
from defend.reporting.record import Record
from defend.reporting.tracking import Tracker, tracked
from defend.storage import checkpoint
from defend.storage.files import read_json, write_json
from defend.storage.folder import EVALUATION, claim, default_folder
from defend.storage.identity import digest
from defend.storage.weights import put, read_weights
from defend.training.loop import Extras, train

_HISTORY = "history.json"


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
    upload: Collection[str]

    def trained(self, job: Job) -> bool:
        files = (self.out / job.label / name for name in (_HISTORY, checkpoint.FILE_NAME))
        return from_first(all, map(Path.exists, files))

    def model(self, label: str) -> nn.Module:
        """A trained model, from its saved file as a user will load it."""
        path = self.out / label / checkpoint.FILE_NAME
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
        data = inputs.train
        if job.data.attack:
            data = _attacked(model.to(self.backend.device), data, job.data.attack)
            objective = replace(objective, bounds=None)
        extras = Extras(
            validation=inputs.validation,
            probe_eps=job.eps,
            seed=job.seed,
            device=self.backend.device,
            resume=folder / "state.safetensors",
            on_epoch=tracker.log_epoch,
            progress=job.label,
        )
        history = train(model, data, objective, job.train, extras)
        from_first(checkpoint.save, folder / checkpoint.FILE_NAME, model, inputs.card)
        from_first(write_json, folder / _HISTORY, asdict(history))
        tracker.log_history(history)

    def _measurement(self, job: Job) -> Measurement:
        inputs, how = self.inputs[job.label], replace(job.evaluate, eps=job.eps)
        return Measurement(self.model(job.label), inputs.card, inputs.test, how)

    def _stored(self, job: Job) -> Record | None:
        """The job's evaluation, if it was made of these weights in the way that is asked for."""
        if not self.trained(job):
            return None
        folder, wanted = self.out / job.label, self._measurement(job)
        return from_first(
            wanted.stored, [folder / EVALUATION, _earlier(folder, [wanted.key, wanted.attacks_key])]
        )

    def _finish(self, job: Job, config: Record) -> Record:
        folder, data = self.out / job.label, str(self.inputs[job.label].card.data)
        with tracked(self.out, job.label, config, "train") as tracker:
            if not self.trained(job):
                self._train(job, tracker)
            history = from_first(read_json, folder / _HISTORY)
            record = {
                "name": job.name,
                "variant": job.variant,
                "grid": job.point,
                "seed": job.seed,
                "checkpoint": f"{job.label}/{checkpoint.FILE_NAME}",
                "data": data,
                "train_seconds": sum(epoch["seconds"] for epoch in history["epochs"]),
                "history": history,
                "weights_sha256": from_first(file_digest, folder / checkpoint.FILE_NAME),
            } | self._measurement(job).take()
            from_first(_keep, folder, record)
            tracker.log_evaluation(record, images=is_named(data) or "images" in self.upload)
            if "weights" in self.upload:
                tracker.log_weights(folder / checkpoint.FILE_NAME)
        return record

    def run(self, job: Job) -> Record:
        """Train and measure the job, as far as that has not been done."""
        inputs, folder = self.inputs[job.label], self.out / job.label
        config = {"recipe": self.name} | job.resolved() | {"sha256": inputs.digests}
        from_first(write_json, folder / "recipe.json", config)
        if record := self._stored(job):
            from_first(_keep, folder, record)
        return record or self._finish(job, config)


@contextmanager
def opened(
    recipe: Recipe, out: Path | None, device: str | None, upload: Collection[str]
) -> Iterator[Experiment]:
    """Check every job, and then hold the output folder."""
    chosen, load = Backend.choose(device), cache(read_data)
    variants = {job.name: job for job in recipe.jobs}
    prepared = {name: prepare(job, load) for name, job in variants.items()}
    inputs = {job.label: replace(prepared[job.name], job=job) for job in recipe.jobs}
    parts = {label: given.identity for label, given in inputs.items()}
    out = out or from_first(default_folder, recipe.name, parts)
    with claim(out, parts, FILES):
        yield Experiment(recipe.name, inputs, out, chosen, upload)


def train_recipe(
    recipe: Recipe, out: Path | None, device: str | None, upload: Collection[str]
) -> None:
    with opened(recipe, out, device, upload) as experiment:
        runs = [experiment.run(job) for job in recipe.jobs]
        show(experiment.out, save(experiment.out, recipe.name, recipe.description, runs))
