"""`defend.fit` and `defend.evaluate`, which log to a W&B run of the user's when given one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from defend.audit import evaluate as audit
from defend.audit.own_attacks import OwnAttack
from defend.audit.plans import Effort
from defend.audit.report import Report
from defend.backends import ranks
from defend.data.examples import Data
from defend.errors import spell_checked
from defend.recipe.testing import check_unseen
from defend.reporting.record import record_of
from defend.targets.adapter import Model
from defend.targets.defaults import AUTO
from defend.threats.box import Bounds
from defend.threats.budgets import Budget
from defend.training.history import Epoch, History
from defend.training.loop import Extras, train
from defend.training.objectives import Goodfellow, Objective
from defend.training.settings import Metric, Settings

if TYPE_CHECKING:
    from defend.reporting.tracking import Tracker


def _tracker(run: Any) -> "Tracker":
    from defend.reporting.tracking import Tracker  # imports W&B, which most calls do not need

    return Tracker(run if ranks.rank() == 0 else None, shared=True)


@spell_checked
def fit(
    model: Model,
    data: Data,
    objective: Objective | None = None,
    *,
    epochs: int = Settings.epochs,
    batch_size: int | None = None,
    optimizer: Literal["adam", "sgd"] = Settings.optimizer,
    learning_rate: float = Settings.learning_rate,
    schedule: Sequence[tuple[float, float]] = Settings.schedule,
    momentum: float = Settings.momentum,
    final_momentum: float | None = None,
    weight_decay: float = Settings.weight_decay,
    ramp: float | None = None,
    overshoot: float = Settings.overshoot,
    shift: int = Settings.shift,
    max_grad_norm: float | None = None,
    max_weight_norm: float | None = None,
    l1_decay: float = Settings.l1_decay,
    select: Metric | None = None,
    validation: Data | None = None,
    probe_eps: Budget | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    resume: str | Path | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    progress: bool | str = True,
    run: Any = None,
) -> History:
    """Train `model` in place on all of `data`, by default on Goodfellow's objective.

    `batch_size` defaults to a loader's own, or else to 128. With `validation`, each epoch is
    probed with FGSM and PGD at `probe_eps`, by default the objective's budget. `resume` names a
    file that holds the state of training; the same call goes on from it. `run` is a W&B run to
    log the curves to. docs/training.md explains every setting.
    """
    if batch_size is None:
        own = getattr(data, "batch_size", None)
        batch_size = own or getattr(getattr(data, "batch_sampler", None), "batch_size", None)
        batch_size = batch_size or Settings.batch_size
    given, tracker = dict(locals()), None if run is None else _tracker(run)

    def each_epoch(epoch: Epoch) -> object:
        if tracker:
            tracker.log_epoch(epoch)
        return on_epoch and on_epoch(epoch)

    given["on_epoch"] = each_epoch
    plan, extras = ({f.name: given[f.name] for f in fields(kind)} for kind in (Settings, Extras))
    history = train(model, data, objective or Goodfellow(), Settings(**plan), Extras(**extras))
    if tracker:
        tracker.log_history(history)
    return history


@spell_checked
def evaluate(
    model: Model,
    data: Data,
    eps: Budget | None = None,
    *,
    effort: Effort = "default",
    n: int | None = None,
    epsilons: Iterable[float] | None = None,
    bounds: Bounds = AUTO,
    attacks: Iterable[OwnAttack] | Mapping[str, OwnAttack] = (),
    surrogate: Model | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = False,
    run: Any = None,
    upload_images: bool = False,
) -> Report:
    """Measure `model` against the threat `eps`. A number, or one for each feature, means L∞.

    `eps` and `bounds` default to those that the model was trained with. Clean and FGSM accuracy
    use all of `data`; DeepFool and the audit use a random sample of `n` images, by default all.
    `epsilons` are the sizes of the FGSM sweep, and with `effort="full"` each gets the whole audit.
    `attacks` are functions of your own to run as well. `surrogate` is a model whose gradient is
    used in place of the model's. `run` is a W&B run to log the curves to, with examples if
    `upload_images`. docs/evaluation.md explains the report.
    """
    check_unseen(model, data)
    report = audit.evaluate(
        model,
        data,
        eps,
        effort=effort,
        n=n,
        epsilons=epsilons,
        bounds=bounds,
        attacks=attacks,
        surrogate=surrogate,
        device=device,
        seed=seed,
        progress=progress,
    )
    if run is not None:
        _tracker(run).log_evaluation(record_of(report), images=upload_images)
    return report
