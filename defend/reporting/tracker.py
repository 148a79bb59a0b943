"""What is logged to one W&B run. The keys are listed in docs/wandb.md."""

import base64
import io
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import wandb
from PIL import Image

from defend.reporting import summary
from defend.storage.files import Record
from defend.threats.names import kind_of

_HEADLINES = (*(f"{name}_accuracy" for name in summary.ACCURACIES), "gradient_masking", "n")


@contextmanager
def harmless(outcome: str) -> Iterator[None]:
    """Whatever goes wrong in W&B, the work goes on."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"W&B failed, so {outcome}: {error}", stacklevel=1)


_logs = harmless("it lacks some of this run")


def _of_history(history: Record) -> Record:
    """The kept epoch's validation figures, which a sweep may choose on."""
    kept = history["epochs"][history["kept_epoch"] - 1]
    values = {f"validation_{k}": v for k, v in kept.items() if "accuracy" in k and v is not None}
    return values | {"train_seconds": sum(epoch["seconds"] for epoch in history["epochs"])}


def _of_evaluation(record: Record) -> Record:
    headlines = {name: record[name] for name in _HEADLINES}
    headlines |= {"audit_eps": record["eps"], "threat": summary.budget(record)}
    headlines[f"robust/{kind_of(record['threat'])}_accuracy"] = record["robust_accuracy"]
    for group, kind in ("audited", "audited"), ("members", "robust"), ("attacks", "attack"):
        shares = record[group].items()
        headlines |= {f"{kind}/{name}_accuracy": share and share["value"] for name, share in shares}
    for norm, found in record["deepfool"].items():
        headlines |= {f"deepfool/{norm}_{k}": found[k] for k in ("median", "rho", "not_fooled")}
    return {key: value for key, value in headlines.items() if value is not None}


class Tracker:
    """Logs to one W&B run, or to none.

    In a `shared` run, the user logs keys of their own too. A run that `is_new` lacks the epochs
    that were trained before it began. `upload` may hold "weights" and "images".
    """

    def __init__(
        self,
        run: wandb.Run | None,
        *,
        shared: bool = False,
        is_new: bool = False,
        upload: Collection[str] = (),
    ) -> None:
        self._run, self._defined, self.is_new, self._upload = run, set[str](), is_new, upload
        self._quiet: dict[str, Any] = {} if shared else {"summary": "none"}

    def _point(self, axis: str, position: float, values: dict[str, Any]) -> None:
        """One point of each of these curves. Without `step=`, so that no order loses any."""
        assert self._run is not None
        for key in values.keys() - self._defined:
            self._run.define_metric(axis, hidden=bool(self._quiet), **self._quiet)
            self._run.define_metric(key, step_metric=axis, **self._quiet)
            self._defined.add(key)
        self._run.log({axis: position, **values})

    @_logs
    def log_epoch(self, epoch: Record) -> None:
        values = {
            f"{'validation' if name.endswith('accuracy') else 'train'}/{name}": value
            for name, value in epoch.items()
            if name != "epoch" and value is not None
        }
        if self._run:
            self._point("epoch", epoch["epoch"], values)

    @_logs
    def log_history(self, history: Record) -> None:
        if self._run:
            self._run.summary.update(_of_history(history))

    @_logs
    def log_evaluation(self, record: Record, *, images: bool) -> None:
        if not self._run:
            return
        for name in ("fgsm", "worst_case"):
            curve = record[name]
            for i, eps in enumerate(curve["epsilons"]):
                point = {f"{name}/{key}": curve[key][i] for key in ("accuracy", "low", "high")}
                # Sizes in different norms must not share a plot, so each has a key of its own.
                point[f"{name}/{kind_of(record['threat'])}_accuracy"] = curve["accuracy"][i]
                self._point("eps", eps, point)
        media: dict[str, Any] = {}
        for norm, found in record["deepfool"].items():
            distances, shares = summary.fooled_within(found)
            for i in np.unique(np.linspace(0, len(distances) - 1, 21).astype(int)):
                self._point("distance", distances[i], {f"deepfool/{norm}_fooled": shares[i]})
            if distances[1:]:
                media[f"deepfool/{norm}_histogram"] = wandb.Histogram(distances[1:])
        self._run.summary.update(_of_evaluation(record))
        if images and record["examples"]:
            media["examples"] = [_image(record, example) for example in record["examples"]]
        self._run.log(media)

    @_logs
    def log_run(self, record: Record, weights: Path | None, *, own_data: bool) -> None:
        """A finished run: its figures, and what the user allows of its images and weights."""
        if "history" in record:
            self.log_history(record["history"])
        self.log_evaluation(record, images=not own_data or "images" in self._upload)
        if self._run and weights and "weights" in self._upload:
            self._run.log_artifact(weights, f"model-{self._run.id}", "model")

    @_logs
    def log_means(self, records: list[Record]) -> None:
        """The mean of each headline figure that all these runs have."""
        first, *others = (
            _of_evaluation(run) | (_of_history(run["history"]) if "history" in run else {})
            for run in records
        )
        means = {
            key: fmean([value, *(other[key] for other in others)])
            for key, value in first.items()
            if not isinstance(value, str) and all(key in other for other in others)
        }
        if self._run:
            self._run.log(means)

    @_logs
    def log_claims(self, claims: list[Record]) -> None:
        columns = ["name", "paper", "measured", "spread", "verdict", "shortened"]
        verdicts = [claim["verdict"] for claim in claims]
        if self._run:
            rows = [[claim[column] for column in columns] for claim in claims]
            self._run.log({"claims": wandb.Table(columns, rows)})  # type: ignore[arg-type]
            self._run.summary.update(
                {f"claims_{v.replace(' ', '_')}": verdicts.count(v) for v in summary.VERDICTS}
            )


def _image(record: Record, example: Record) -> wandb.Image:
    label, guess = (summary.class_name(record, example[key]) for key in ("label", "predicted"))
    caption = f"{example['attack']}, ε = {example['eps']:.3g}: {label} → {guess}"
    return wandb.Image(Image.open(io.BytesIO(base64.b64decode(example["png"]))), caption=caption)
