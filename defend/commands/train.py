"""`defend train`: train, evaluate and log each job of a recipe that is not finished yet."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import nn

from defend.backends.device import choose_device, isolated, seed_generators
from defend.backends.ranks import from_first
from defend.commands.output import measure, save, show
from defend.data.examples import Batch
from defend.data.named import is_named
from defend.data.sources import load_data
from defend.papers.measures import fgsm_at_90, papers_deepfool
from defend.recipe.inputs import Inputs, file_digest, prepare
from defend.recipe.job import Job, label
from defend.recipe.recipe import Recipe
from defend.recipe.tables import Table
from defend.reporting.record import Record
from defend.reporting.tracking import Tracker, tracked
from defend.storage import checkpoint
from defend.storage.files import read_json, write_json
from defend.storage.folder import EVALUATION, claim, default_folder
from defend.storage.weights import put, read_weights
from defend.training.loop import fit


def _attacked(model: nn.Module, data: Batch, attack: str) -> Batch:
    """The fixed perturbed training set of the DeepFool paper's fine-tuning."""
    x, y = data
    change = papers_deepfool(model, x) if attack == "deepfool" else fgsm_at_90(model, x, y)[0]
    return x + change.nan_to_num_(0.0), y


@dataclass(frozen=True)
class Experiment:
    """A recipe's jobs in their output folder. Only rank 0 touches the files."""

    name: str
    inputs: dict[str, Inputs]  # by label
    settings: dict[str, Table]
    out: Path
    device: torch.device
    upload: Collection[str]

    def finished(self, job: Job) -> Record | None:
        folder = self.out / job.label
        whole = all((folder / name).exists() for name in (EVALUATION, checkpoint.FILE_NAME))
        return read_json(folder / EVALUATION) if whole else None

    def model(self, label: str) -> nn.Module:
        """A trained model, from its saved file as a user will load it."""
        path = self.out / label / checkpoint.FILE_NAME
        with isolated(self.device):
            model = self.inputs[label].build(fresh=True)
        put(model, from_first(read_weights, path), path)
        return model.to(self.device).eval()

    def _train(self, job: Job, tracker: Tracker) -> Record:
        inputs, folder, objective = self.inputs[job.label], self.out / job.label, job.objective
        with isolated(self.device):
            seed_generators(job.seed, self.device)
            model = inputs.build()
        if start := job.origin.start:
            put(model, self.model(label(start, job.seed)).state_dict(), self.out / start)
        train, validation = inputs.training()
        if job.data.attack:
            train = _attacked(model.to(self.device), train, job.data.attack)
            objective = replace(objective, bounds=None)
        history = fit(
            model,
            train,
            objective,
            validation=validation,
            probe_eps=job.eps,
            seed=job.seed,
            device=self.device,
            resume=folder / "state.safetensors",
            on_epoch=tracker.log_epoch,
            progress=job.label,
            **asdict(job.train),
        )
        from_first(checkpoint.save, folder / checkpoint.FILE_NAME, model, inputs.card)
        from_first(write_json, folder / "history.json", asdict(history))
        tracker.log_history(history)
        return {"train_seconds": history.seconds, "history": asdict(history)}

    def run(self, job: Job) -> Record:
        if record := from_first(self.finished, job):
            return record
        folder, inputs = self.out / job.label, self.inputs[job.label]
        config, data = {"recipe": self.name} | self.settings[job.label], str(inputs.card.data)
        from_first(write_json, folder / "recipe.json", config)
        with tracked(self.out, job.label, config, "train") as tracker:
            record = {
                "name": job.name,
                "seed": job.seed,
                "checkpoint": f"{job.label}/{checkpoint.FILE_NAME}",
                "data": data,
            } | self._train(job, tracker)
            how = replace(job.evaluate, eps=job.eps)
            record["weights_sha256"] = from_first(file_digest, folder / checkpoint.FILE_NAME)
            record |= measure(self.model(job.label), inputs.test(), how, job.data.bounds)
            from_first(write_json, folder / EVALUATION, record)
            tracker.log_evaluation(record, images=is_named(data) or "images" in self.upload)
            if "weights" in self.upload:
                tracker.log_weights(folder / checkpoint.FILE_NAME)
        return record


@contextmanager
def opened(
    recipe: Recipe, out: Path | None, device: str | None, upload: Collection[str]
) -> Iterator[Experiment]:
    """Check every job, and then hold the output folder."""
    chosen, load = choose_device(device), cache(load_data)
    variants = {job.name: job for job in recipe.jobs}
    prepared = {name: prepare(job, load) for name, job in variants.items()}
    inputs = {job.label: replace(prepared[job.name], job=job) for job in recipe.jobs}
    settings = {label: given.settings() for label, given in inputs.items()}
    out = out or default_folder(recipe.name, settings)
    with claim(out, settings):
        yield Experiment(recipe.name, inputs, settings, out, chosen, upload)


def train_recipe(
    recipe: Recipe, out: Path | None, device: str | None, upload: Collection[str]
) -> None:
    with opened(recipe, out, device, upload) as experiment:
        runs = [experiment.run(job) for job in recipe.jobs]
        show(experiment.out, save(experiment.out, recipe.name, recipe.description, runs))
