"""`defend.fit`, `defend.evaluate` and `defend.compare`: the commands, for Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from defend.arguments import checked
from defend.audit import evaluate as audit
from defend.audit.own_attacks import OwnAttack
from defend.audit.plans import Effort
from defend.backends import ranks
from defend.backends.precision import Precision
from defend.commands.ranking import MOST_MODELS, ranked
from defend.commands.results import Comparison, Report, unsaved
from defend.data.examples import Data, examples
from defend.data.held import Held
from defend.errors import require
from defend.recipe.testing import check_unseen
from defend.reporting.record import record_of
from defend.storage.loading import load
from defend.targets.adapter import Model, as_module
from defend.targets.defaults import AUTO, box_for, trained_threat
from defend.threats.box import Bounds
from defend.threats.budgets import Budget, threat_of, widest
from defend.training.extensions import FromFunction
from defend.training.history import Epoch, History, Step
from defend.training.loop import Extras, train
from defend.training.objectives import Goodfellow, Objective
from defend.training.settings import Metric, Settings
lazy from defend.reporting.tracker import Tracker


def _tracker(run: Any) -> Tracker:
    return Tracker(run if ranks.rank() == 0 else None, shared=True)


@checked
def fit(
    model: Model,
    data: Data,
    objective: Objective | Callable[..., torch.Tensor] | None = None,
    *,
    eps: Budget | None = None,
    bounds: Bounds = AUTO,
    epochs: int = Settings.epochs,
    batch_size: int | None = None,
    focus: float = Settings.focus,
    optimizer: str | Optimizer | Callable[..., Optimizer] = "adam",
    learning_rate: float = Settings.learning_rate,
    muon_rate: float = Settings.muon_rate,
    schedule: Sequence[tuple[float, float]] = Settings.schedule,
    scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
    scheduler_every: Literal["step", "epoch"] | None = None,
    momentum: float = Settings.momentum,
    final_momentum: float | None = None,
    weight_decay: float = Settings.weight_decay,
    average: float | None = None,
    ramp: float | None = None,
    overshoot: float = Settings.overshoot,
    shift: int = Settings.shift,
    affine: float = Settings.affine,
    augment: Callable[..., Any] | None = None,
    augment_until: float = Settings.augment_until,
    max_grad_norm: float | None = None,
    max_weight_norm: float | None = None,
    l1_decay: float = Settings.l1_decay,
    select: Metric | None = None,
    patience: int | None = None,
    precision: Precision = "auto",
    validation: Data | None = None,
    probe_eps: Budget | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    resume: str | Path | None = None,
    on_step: Callable[[Step], object] | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    progress: bool | str = True,
    run: Any = None,
) -> History:
    """Train `model` in place on all of `data`, by default on Goodfellow's objective.

    The objective can be a function `(model, x, y, threat) -> loss`; `eps` and `bounds` then give
    its threat. `batch_size` defaults to a loader's own, or else to 128. With `validation`, each
    epoch is probed with FGSM and PGD at `probe_eps`, by default the objective's budget. `resume`
    names a file that holds the state of training; the same call goes on from it. `run` is a W&B
    run to log the curves to. The other keywords are the keys of a recipe's `[train]` table.
    """
    if isinstance(objective, Objective):
        unset = eps is None and isinstance(bounds, str)
        require(unset, "This objective has its own eps and bounds. Set them there.")
    elif objective is None:
        objective = Goodfellow(eps, bounds=bounds)
    else:
        require(
            not isinstance(objective, torch.Tensor),
            "Give the data as one pair: fit(model, (x, y)).",
        )
        is_function = callable(objective) and not isinstance(objective, type)
        require(
            is_function,
            f"Give an objective such as PGD(), or a function; not {objective!r}.",
        )
        objective = FromFunction(eps, bounds=bounds, function=objective)
    if batch_size is None:
        own = getattr(data, "batch_size", None)
        batch_size = own or getattr(getattr(data, "batch_sampler", None), "batch_size", None)
        batch_size = batch_size or Settings.batch_size
    given, tracker = dict(locals()), None if run is None else _tracker(run)

    def each_epoch(epoch: Epoch) -> object:
        if tracker:
            tracker.log_epoch(vars(epoch))
        return on_epoch and on_epoch(epoch)

    given["on_epoch"] = each_epoch
    plan, extras = ({f.name: given[f.name] for f in fields(kind)} for kind in (Settings, Extras))
    history = train(model, data, objective, Settings(**plan), Extras(**extras))
    if tracker:
        tracker.log_history(asdict(history))
    return history


@checked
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
    deepfool: Literal["refined", "paper"] = "refined",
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
    `attacks` are functions of your own to run as well. `deepfool="paper"` reports the
    distances of the paper's own algorithm. `surrogate` is a model whose gradient is
    used in place of the model's. `run` is a W&B run to log the curves to, with examples if
    `upload_images`. It runs on a GPU if there is one, unless `device` says otherwise.
    """
    check_unseen(model, data)
    found = audit.evaluate(
        model,
        data,
        eps,
        effort=effort,
        n=n,
        epsilons=epsilons,
        bounds=bounds,
        attacks=attacks,
        deepfool=deepfool,
        surrogate=surrogate,
        device=device,
        seed=seed,
        progress=progress,
    )
    report = Report(**vars(found))
    if run is not None:
        _tracker(run).log_evaluation(record_of(report), images=upload_images)
    return report


@checked
def compare(
    models: Mapping[str, Model | str | Path] | Iterable[str | Path],
    data: Data,
    eps: Budget | None = None,
    *,
    effort: Effort = "default",
    n: int | None = None,
    bounds: Bounds = AUTO,
    attacks: Sequence[OwnAttack] | Mapping[str, OwnAttack] = (),
    device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Comparison:
    """Rank models on the same images under one threat, by default the widest of their own.

    `models` maps names to models, or to whatever `load` opens. The keywords are `evaluate`'s.
    """
    named = models if isinstance(models, Mapping) else {str(source): source for source in models}
    require(1 <= len(named) <= MOST_MODELS, f"Give 1 to {MOST_MODELS} models, not {len(named)}.")
    given = examples(data)
    if not isinstance(given.source, Held):  # read once, so that all see the same random draws
        given = examples(given.take(len(given)))
    modules = [
        load(model) if isinstance(model, str | Path) else as_module(model, given.sample)
        for model in named.values()
    ]
    box, *others = (box_for(module, given.sample, bounds, eps) for module in modules)
    require(all(other.spec == box.spec for other in others), "These models have different bounds.")
    threat = threat_of(widest(trained_threat(m, box) for m in modules) if eps is None else eps, box)
    how: dict[str, Any] = {"effort": effort, "n": n, "attacks": attacks, "seed": seed}
    reports = [
        evaluate(m, given.source, threat, device=device, progress=progress, **how) for m in modules
    ]
    runs = [unsaved(str(name), record_of(r)) for name, r in zip(named, reports, strict=True)]
    assert isinstance(given.source, Held)
    x, y = given.source.part(reports[0].indices).tensors()
    return Comparison(ranked(runs, modules, [x] * len(modules), y, threat, device))
