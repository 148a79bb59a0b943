"""The one training loop."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from defend.backends import ranks
from defend.backends.checks import check_labels, check_model
from defend.backends.device import choose_device, isolated, mode, placement, seed_generators
from defend.backends.kernels import tune
from defend.backends.progress import progress_bar
from defend.data.examples import Batch, Data, Examples, examples, joined
from defend.errors import require, unknown
from defend.training import watchdog
from defend.training.augmentation import shifted
from defend.training.history import Epoch, History
from defend.training.objectives import Goodfellow, Objective
from defend.training.parallel import agree, shared_loss, with_own_noise
from defend.training.settings import Settings
from defend.training.state import State


def fit(
    model: nn.Module,
    data: Data,
    objective: Objective | None = None,
    *,
    validation: Data | None = None,
    probe_eps: float | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    resume: str | Path | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    progress: bool | str = True,
    **settings: Any,
) -> History:
    """Train `model` in place on all of `data`, by default on Goodfellow's objective.

    `settings` are the fields of `Settings`, such as `epochs` and `batch_size`. With `validation`,
    each epoch is probed with FGSM and PGD at `probe_eps` (by default the objective's ε). `resume`
    names a file that holds the state after each epoch; the same call goes on from it.
    """
    known = [setting.name for setting in fields(Settings)]
    for name in settings.keys() - known:
        raise unknown("setting", name, known)
    plan, objective = Settings(**settings), objective or Goodfellow()
    require(validation is not None or not plan.select, "select needs validation data.")
    train = examples(data, objective.bounds)
    held_out = None if validation is None else examples(validation, objective.bounds)
    if seed is None:
        seed = ranks.from_first(int, torch.randint(2**31, (), device="cpu"))
    home, _ = placement(model, train.sample)
    device = home if device is None and home.type == "cuda" else choose_device(device)

    with isolated(device), _lent(model, train.sample, device) as dtype:
        for part in filter(None, (train, held_out)):
            check_labels(part.labels, len(part), check_model(model, part.sample))
        loss = shared_loss(tune(model, train.sample.to(device, dtype), training=True), objective)
        train, steps = train.to(device), train.steps(plan.batch_size)
        seed_generators(seed, device)
        shapes = [tuple(weight.shape) for weight in model.parameters()]
        facts = {"objective": type(objective).__name__, "examples": len(train), "shapes": shapes}
        job = {key: repr(value) for key, value in (facts | vars(objective) | vars(plan)).items()}
        state = State(model, plan.optimizer_for(model), device, job)
        if resume is not None and ranks.from_first(Path(resume).exists):
            state.restore(Path(resume))

        title = "training" if progress is True else progress or None
        with progress_bar(title, plan.epochs * steps, len(state.epochs) * steps) as bar:
            for number in range(len(state.epochs) + 1, plan.epochs + 1):
                start = time.perf_counter()
                record = _epoch(loss, state, train, objective, plan, bar.update)
                if held_out is not None:
                    eps = objective.eps if probe_eps is None else probe_eps
                    record |= ranks.from_first(
                        watchdog.probe, model, held_out, eps, objective.bounds
                    )
                epoch = Epoch(number, seconds=time.perf_counter() - start, **record)
                _record(state, epoch, plan)
                if resume is not None:
                    ranks.from_first(state.save, Path(resume))
                shown = {k.removesuffix("_accuracy"): v for k, v in record.items() if "acc" in k}
                bar.set_postfix({"epoch": number, "loss": epoch.loss, **shown}, refresh=False)
                if on_epoch is not None:
                    on_epoch(epoch)
        if state.best:
            model.load_state_dict(state.best)
    if objective.eps:
        vars(model)["training_eps"] = objective.eps
    kept = state.best_epoch or plan.epochs
    return History(tuple(state.epochs), kept, watchdog.overfit_epoch(state.epochs))


@contextmanager
def _lent(model: nn.Module, sample: Tensor, device: torch.device) -> Iterator[torch.dtype]:
    """The model in training mode on `device`, in float32 or wider; then back as it was."""
    home, dtype = placement(model, sample)
    working = torch.promote_types(dtype, torch.float32)
    try:
        with mode(model, training=True):
            model.to(device, None if working == dtype else working).zero_grad()
            yield working
    finally:
        model.to(home, None if working == dtype else dtype).zero_grad()


def _epoch(
    loss_on: nn.Module,
    state: State,
    train: Examples,
    objective: Objective,
    plan: Settings,
    advance: Callable[[], object],
) -> dict[str, float]:
    device, dtype = placement(state.model, train.sample)
    steps, done = train.steps(plan.batch_size), len(state.epochs)
    ramp_end = objective.default_ramp if plan.ramp is None else plan.ramp
    total = torch.zeros((), device=device)
    seen: list[Batch] = []
    batches = with_own_noise(train.batches(plan.batch_size, shuffle=True), device)
    for step, (x, y) in enumerate(batches, done * steps):
        x, y = x.to(device, dtype), y.to(device)
        if len(seen) * plan.batch_size < 256:
            seen.append((x, y))
        if plan.shift:
            x = shifted(x, plan.shift)
        progress = (step + 0.5) / (plan.epochs * steps)
        ramp = plan.overshoot * (min(1.0, progress / ramp_end) if ramp_end else 1.0)
        loss = loss_on(x, y, ramp)
        loss.backward()
        plan.step(state.optimizer, progress)
        total.add_(loss.detach(), alpha=len(x))
        advance()
    mean = agree(state.model, total) / len(train)
    watchdog.check_health(state.model, mean, joined(seen), done + 1, plan.epochs, steps)
    return {"loss": mean, "eps": objective.eps * ramp, "learning_rate": plan.rate_at(progress)}


def _record(state: State, epoch: Epoch, plan: Settings) -> None:
    state.epochs.append(epoch)
    if plan.select and all(
        getattr(epoch, plan.select) >= getattr(other, plan.select) for other in state.epochs
    ):
        state.keep_as_best()
    if watchdog.overfit_epoch(state.epochs) == epoch.epoch and ranks.rank() == 0:
        kept = (
            "The best epoch is kept." if plan.select else "select='robust_accuracy' keeps the best."
        )
        warnings.warn(
            f"Catastrophic overfitting in epoch {epoch.epoch}: validation accuracy is "
            f"{epoch.fgsm_accuracy:.0%} under FGSM but fell to {epoch.robust_accuracy:.0%} under "
            f"PGD. {kept} A multi-step objective avoids it.",
            stacklevel=3,
        )
