"""Weights & Biases: the one place that imports it. The keys are listed in docs/tracking.md."""

import base64
import io
import os
import secrets
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from PIL import Image

from defend.reporting import summary
from defend.reporting.record import Record
from defend.storage.files import write
from defend.training.history import Epoch

_START_SECONDS = 15
_AXES = {"train/*": "epoch", "validation/*": "epoch", "fgsm/*": "eps", "worst_case/*": "eps"}
_HEADLINES = (
    *(f"{name}_accuracy" for name in summary.ACCURACIES),
    *("gradient_masking", "n", "train_seconds"),
)


class Tracker:
    """Logs to one W&B run."""

    def __init__(self, run: wandb.Run, *, images: bool) -> None:
        self._run, self._images = run, images
        for curves, axis in _AXES.items():
            run.define_metric(axis, hidden=True, summary="none")
            run.define_metric(curves, step_metric=axis, summary="none")

    def log_epoch(self, epoch: Epoch) -> None:
        values = {
            f"{'validation' if name.endswith('accuracy') else 'train'}/{name}": value
            for name, value in vars(epoch).items()
            if name != "epoch" and value is not None
        }
        self._run.log({"epoch": epoch.epoch, **values})

    def log_evaluation(self, record: Record) -> None:
        for name in ("fgsm", "worst_case"):
            curve = record[name]
            for i, eps in enumerate(curve["epsilons"]):
                point = {f"{name}/{key}": curve[key][i] for key in ("accuracy", "low", "high")}
                self._run.log({"eps": eps, **point})
        headlines = {name: record[name] for name in _HEADLINES} | {"audit_eps": record["eps"]}
        media: dict[str, Any] = {}
        for norm, found in record["deepfool"].items():
            headlines |= {
                f"deepfool/{norm}_{key}": found[key] for key in ("median", "rho", "not_fooled")
            }
            if fooled := [distance for distance in found["distance"] if distance]:
                media[f"deepfool/{norm}_histogram"] = wandb.Histogram(fooled)
        if self._images and record["examples"]:
            media["examples"] = [_image(example) for example in record["examples"]]
        self._run.log(media)
        self._run.summary.update({k: v for k, v in headlines.items() if v is not None})


def _image(example: Record) -> wandb.Image:
    caption = f"{example['attack']}, ε = {example['eps']:.3g}: {summary.caption(example)}"
    return wandb.Image(Image.open(io.BytesIO(base64.b64decode(example["png"]))), caption=caption)


def _start(out: Path, name: str, config: Record) -> wandb.Run:
    """Online for a user who is logged in and in reach of the service; else offline, unasked."""
    id_file = out / "wandb" / f"{name}.id"
    if not id_file.exists():
        write(id_file, secrets.token_hex(6))

    def init(**settings: Any) -> wandb.Run:
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "defend"),
            dir=out,
            id=id_file.read_text(),
            name=name,
            group=config["variant"],
            config=config,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", finish_timeout=60, **settings),
        )

    if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return init()
    try:
        if wandb.login(prompt=False, verify=False):
            return init(resume="allow", init_timeout=_START_SECONDS)
    except wandb.Error as error:
        warnings.warn(f"W&B did not start, so this run is logged offline: {error}", stacklevel=1)
        wandb.teardown()  # or the failed start would keep its hold on the id
    return init(mode="offline")


@contextmanager
def tracked(out: Path, name: str, config: Record, *, images: bool) -> Iterator[Tracker]:
    """One W&B run, which goes on under the same id when `out` and `name` are used again."""
    with _start(out, name, config) as run:
        yield Tracker(run, images=images)


def sync_hint(out: Path) -> list[str]:
    """How to upload the folder's offline runs, if it has any."""
    if not any((out / "wandb").glob("offline-run-*")):
        return []
    folder = shlex.quote(str(out / "wandb"))
    return [f"W&B logged offline. To upload: wandb login && wandb sync {folder}/offline-run-*"]
