"""Weights & Biases runs: the one place that logs. The keys are listed in docs/tracking.md."""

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
from urllib.parse import quote

import numpy as np
import wandb
from PIL import Image

from defend.backends import ranks
from defend.reporting import summary
from defend.reporting.record import Record
from defend.storage.files import write
from defend.training.history import Epoch, History

_START_SECONDS, _FINISH_SECONDS = 10, 20
_HEADLINES = (
    *(f"{name}_accuracy" for name in summary.ACCURACIES),
    *("gradient_masking", "n", "train_seconds"),
)
_unreachable: set[str] = set()  # services that have failed to answer, so that no run waits again


@contextmanager
def _harmless(outcome: str) -> Iterator[None]:
    """Whatever goes wrong in W&B, the work goes on."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"W&B failed, so {outcome}: {error}", stacklevel=1)


_logs = _harmless("it lacks some of this run")


class Tracker:
    """Logs to one W&B run, or to none. In a `shared` run, the user logs keys of their own too."""

    def __init__(self, run: wandb.Run | None, *, shared: bool = False) -> None:
        self._run, self._defined = run, set[str]()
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
    def log_epoch(self, epoch: Epoch) -> None:
        values = {
            f"{'validation' if name.endswith('accuracy') else 'train'}/{name}": value
            for name, value in vars(epoch).items()
            if name != "epoch" and value is not None
        }
        if self._run:
            self._point("epoch", epoch.epoch, values)

    @_logs
    def log_history(self, history: History) -> None:
        """The kept epoch's validation figures, which a sweep may choose on."""
        kept = vars(history.epochs[history.kept_epoch - 1])
        values = {
            f"validation_{k}": v for k, v in kept.items() if "accuracy" in k and v is not None
        }
        if self._run:
            self._run.summary.update(values | {"train_seconds": history.seconds})

    @_logs
    def log_evaluation(self, record: Record, *, images: bool) -> None:
        if not self._run:
            return
        headlines = {name: record.get(name) for name in _HEADLINES} | {"audit_eps": record["eps"]}
        headlines["threat"] = summary.budget(record)
        for group, kind in ("audited", "audited"), ("members", "robust"), ("attacks", "attack"):
            shares = record[group].items()
            headlines |= {
                f"{kind}/{name}_accuracy": share and share["value"] for name, share in shares
            }
        for name in ("fgsm", "worst_case"):
            curve = record[name]
            for i, eps in enumerate(curve["epsilons"]):
                point = {f"{name}/{key}": curve[key][i] for key in ("accuracy", "low", "high")}
                self._point("eps", eps, point)
        media: dict[str, Any] = {}
        for norm, found in record["deepfool"].items():
            headlines |= {
                f"deepfool/{norm}_{key}": found[key] for key in ("median", "rho", "not_fooled")
            }
            distances, shares = summary.fooled_within(found)
            for i in np.unique(np.linspace(0, len(distances) - 1, 21).astype(int)):
                self._point("distance", distances[i], {f"deepfool/{norm}_fooled": shares[i]})
            if distances[1:]:
                media[f"deepfool/{norm}_histogram"] = wandb.Histogram(distances[1:])
        self._run.summary.update({k: v for k, v in headlines.items() if v is not None})
        if images and record["examples"]:
            media["examples"] = [_image(record, example) for example in record["examples"]]
        self._run.log(media)

    @_logs
    def log_claims(self, claims: list[Record]) -> None:
        columns = ["name", "paper", "measured", "spread", "verdict"]
        verdicts = [claim["verdict"] for claim in claims]
        if self._run:
            rows = [[claim[column] for column in columns] for claim in claims]
            self._run.log({"claims": wandb.Table(columns, rows)})  # type: ignore[arg-type]
            self._run.summary.update(
                {f"claims_{v.replace(' ', '_')}": verdicts.count(v) for v in summary.VERDICTS}
            )

    @_logs
    def log_weights(self, path: Path) -> None:
        if self._run:
            self._run.log_artifact(path, f"model-{self._run.id}", "model")


def _image(record: Record, example: Record) -> wandb.Image:
    caption = f"{example['attack']}, ε = {example['eps']:.3g}: {summary.caption(record, example)}"
    return wandb.Image(Image.open(io.BytesIO(base64.b64decode(example["png"]))), caption=caption)


def project() -> str:
    return os.environ.get("WANDB_PROJECT", "defend")


def _start(out: Path, name: str, config: Record, kind: str) -> wandb.Run:
    """Online for a user who is logged in and in reach of the service; else offline, unasked."""
    id_file = out / "wandb" / f"{quote(name, errors='replace')}.id"
    if not id_file.exists():
        write(id_file, secrets.token_hex(6))
    recipe, variant = config.get("recipe"), config["variant"]
    group = variant if recipe in (None, variant) else f"{recipe}/{variant}"

    def init(**settings: Any) -> wandb.Run:
        return wandb.init(
            project=project(),
            dir=out.resolve(),  # W&B's service process may have another working folder
            id=id_file.read_text(),
            name=name,
            group=group,
            job_type=kind,
            config=config,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, console="off", finish_timeout=_FINISH_SECONDS, **settings
            ),
        )

    chosen = wandb.setup().settings
    if chosen.mode in ("offline", "dryrun", "disabled"):
        return init()
    if chosen.base_url not in _unreachable:
        try:
            if wandb.login(prompt=False, verify=False):
                return init(resume="allow", init_timeout=_START_SECONDS)
        except wandb.Error as error:
            warnings.warn(f"W&B did not start, so logging is offline: {error}", stacklevel=1)
            _unreachable.add(chosen.base_url)
            wandb.teardown()  # or the failed start would keep its hold on the id
    return init(mode="offline")


@contextmanager
def tracked(out: Path, name: str, config: Record, kind: str) -> Iterator[Tracker]:
    """One W&B run, which goes on under the same id when `out` and `name` are used again."""
    run, exit_code = None, 1
    if ranks.rank() == 0:
        with _harmless("this run is not logged"):
            run = _start(out, name, config, kind)
    try:
        yield Tracker(run)
        exit_code = 0
    finally:
        if run:
            with _harmless("its copy of this run may be incomplete"):
                run.finish(exit_code)


def sync_hint(out: Path) -> list[str]:
    """How to upload the folder's offline runs, if it has any."""
    if not any((out / "wandb").glob("offline-run-*")):
        return []
    folder = shlex.quote(str(out / "wandb"))
    return [f"W&B logged offline. To upload: wandb login && wandb sync {folder}/offline-run-*"]


def logged_in_entity() -> str | None:
    """The user's default W&B entity, or None if they are not logged in."""
    if not wandb.login(prompt=False, verify=False):
        return None
    return wandb.Api(timeout=_START_SECONDS).default_entity
