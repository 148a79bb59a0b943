"""A recipe's claims and figures, from those of its models that are finished."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from matplotlib.figure import Figure

from defend import plugins
from defend.claims.claim import Claim, Drawing, Models
from defend.claims.evidence import Sample
from defend.claims.measures import Subject
from defend.commands.train import Experiment
from defend.data.splits import sample
from defend.errors import require
from defend.recipe import choices
from defend.recipe.job import Job, label
from defend.reporting.record import finite
from defend.storage.files import Record, read_json, write_json
from defend.storage.identity import described, digest

Runs = dict[str, Record]  # one seed's run for each variant that a claim names
_TRAINING_SAMPLE = 10_000


def _stored(found: Sample) -> Record:
    each = None if found.each is None else [finite(round(value, 7)) for value in found.each]
    beside = {name: finite(value) for name, value in found.beside.items()}
    return {"value": finite(found.value), "each": each, "beside": beside}


def _read(stored: Record) -> Sample:
    def number(value: float | None) -> float:
        return math.nan if value is None else value

    beside = {name: number(value) for name, value in stored["beside"].items()}
    return Sample(
        number(stored["value"]), stored["each"] and [*map(number, stored["each"])], beside
    )


def _label(run: Record) -> str:
    return label(run["name"], run["seed"])


class Judge:
    def __init__(self, experiment: Experiment, runs: Sequence[Record]) -> None:
        self._experiment, self._runs = experiment, {(run["name"], run["seed"]): run for run in runs}

    def _job(self, run: Record) -> Job:
        return self._experiment.inputs[_label(run)].job

    @cached_property
    def _shorter(self) -> dict[str | None, str]:
        return {self._job(run).shortens: run["name"] for run in self._runs.values()}

    def _seeds(self, about: Models) -> list[Runs]:
        """Each seed that has all the variants: at full length, or failing that shortened."""
        for names in ({}, self._shorter):
            seeds = [
                {name: self._runs[names.get(name, name), seed] for name in about.variants}
                for seed in dict.fromkeys(seed for _, seed in self._runs)
                if all((names.get(name, name), seed) in self._runs for name in about.variants)
            ]
            if seeds:
                break
        return seeds

    def _subject(self, about: Models, variant: str, runs: Runs) -> Subject:
        run, experiment = runs[variant], self._experiment
        inputs = experiment.inputs[_label(run)]
        names = {variant, about.source or variant, *about.also}
        models, train = {name: experiment.model(_label(runs[name])) for name in names}, inputs.train
        return Subject(
            models[variant],
            models[about.source or variant],
            *inputs.test.tensors(),
            torch.stack([x.sum(0) for x in train.chunks()]).sum(0) / len(train),
            run["robust_accuracy"],
            torch.tensor(run["images"]["robust"]),
            train.part(sample(len(train), _TRAINING_SAMPLE)).tensors(),
            {name: models[name] for name in about.also},
        )

    def _sample(self, claim: Claim, variant: str, runs: Runs) -> Sample:
        """One measure of one model, taken once and then kept beside the model."""
        path = self._experiment.out / _label(runs[variant]) / "measures.json"
        used = [runs[name]["identity"] for name in (variant, claim.source, *claim.also) if name]
        key = digest([described(claim.measure), plugins.digests(claim.measure["name"]), used])
        kept = read_json(path) if path.exists() else {}
        if key not in kept:
            with self._experiment.backend.isolated():
                self._experiment.backend.seed(0)
                take = choices.measure(claim.measure)[1]
                kept[key] = _stored(take(self._subject(claim, variant, runs)))
            write_json(path, kept)
        return _read(kept[key])

    def _samples(self, claim: Claim, seeds: Sequence[Runs]) -> Iterator[Sample]:
        for runs in seeds:
            own, other = self._sample(claim, claim.variant, runs), claim.minus or claim.over
            theirs = other and self._sample(claim, other, runs)
            yield own.relative(theirs, ratio=bool(claim.over)) if theirs else own

    def judged(self, claim: Claim) -> Record:
        seeds, least = self._seeds(claim), claim.collapsed_below or 0
        standing = [runs for runs in seeds if runs[claim.variant]["robust_accuracy"] >= least]
        jobs = [self._job(run) for runs in seeds for run in runs.values()]
        length = min((job.length for job in jobs), default=1)
        return claim.judged(
            list(self._samples(claim, standing)),
            trained=all(job.trains for job in jobs),
            collapsed=len(seeds) - len(standing),
        ) | {"shortened": length if length < 1 else None}

    def drawn(self, drawing: Drawing) -> Figure | None:
        for runs in self._seeds(drawing)[:1]:
            draw = plugins.resolve(drawing.draw, "drawing")
            subject = self._subject(drawing, drawing.variant, runs)
            with plugins.users_code(f"Drawing {drawing.name}"):
                figure = draw(subject)
            require(isinstance(figure, Figure), f"{drawing.draw} must return a Matplotlib figure.")
            return figure  # type: ignore[no-any-return]
        return None
