"""The one training loop."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from defend.backends import ranks
from defend.backends.backend import Backend
from defend.backends.modules import learning, lent, placement
from defend.backends.progress import progress_bar
from defend.data.examples import Data, Examples, examples
from defend.data.held import Batch
from defend.data.loaders import joined
from defend.data.splits import check_mixed
from defend.data.tensors import check_classes
from defend.errors import require
from defend.targets.adapter import Model, as_module
from defend.targets.defaults import are_unit_pixels, note
from defend.targets.training import for_training
from defend.threats.budgets import Budget
from defend.training import watchdog
from defend.training.augmentation import shifted
from defend.training.history import Epoch, History
from defend.training.objectives import Objective
from defend.training.parallel import agree, shared_loss, with_own_noise
from defend.training.settings import Settings
from defend.training.state import State, identity_of


@dataclass(frozen=True, kw_only=True)
class Extras:
    """The keywords of `defend.fit` that are not settings of a recipe's `[train]` table."""

    validation: Data | None = None
    probe_eps: Budget | None = None
    seed: int | None = None
    device: str | torch.device | None = None
    resume: str | Path | None = None
    on_epoch: Callable[[Epoch], object] | None = None
    progress: bool | str = True


def _checked(data: Data, objective: Objective, *, training: bool) -> Examples:
    given = examples(data, training=training)
    objective.threat().box.check(given.extremes)
    return given


def train(
    model: Model, data: Data, objective: Objective, plan: Settings, extras: Extras
) -> History:
    """See `defend.fit`, which adds logging."""
    require(extras.validation is not None or not plan.select, "select needs validation data.")
    given, held_out = _checked(data, objective, training=True), None
    if extras.validation is not None:
        held_out = _checked(extras.validation, objective, training=False)
    check_mixed(given.labels, "the training data")
    seed, resume = extras.seed, None if extras.resume is None else Path(extras.resume)
    if seed is None:
        seed = ranks.from_first(int, torch.randint(2**31, (), device="cpu"))
    module, threat = as_module(model, given.sample), objective.threat()
    backend = Backend.choose(extras.device, placement(module, given.sample)[0])
    probed = objective.threat(extras.probe_eps)

    with (
        backend.isolated(),
        lent(module, given.sample, backend.device, widen=True),
        learning(module),
    ):
        net = for_training(module, given.sample, threat.box)
        for part in filter(None, (given, held_out)):
            check_classes(part.labels, net.habits.classes)
        state = State(module, plan.optimizer_for(module), backend)
        if resume:
            state.identity = identity_of(
                module, given, held_out, objective, plan, extras.seed, probed
            )
        loss, given = shared_loss(net, objective), given.to(backend.device)
        backend.seed(seed)
        if resume and ranks.from_first(resume.exists):
            state.restore(resume)

        steps = given.steps(plan.batch_size)
        title = "training" if extras.progress is True else extras.progress or None
        module.zero_grad()
        with progress_bar(title, plan.epochs * steps, len(state.epochs) * steps) as bar:
            for number in range(len(state.epochs) + 1, plan.epochs + 1):
                start = time.perf_counter()
                record = _epoch(loss, net, state, given, objective, plan, bar.update)
                if held_out is not None:
                    record |= ranks.from_first(watchdog.probe, module, held_out, probed)
                epoch = Epoch(number, seconds=time.perf_counter() - start, **record)
                _record(state, epoch, plan)
                if resume:
                    ranks.from_first(state.save, resume)
                shown = {k.removesuffix("_accuracy"): v for k, v in record.items() if "acc" in k}
                bar.set_postfix({"epoch": number, "loss": epoch.loss, **shown}, refresh=False)
                if extras.on_epoch is not None:
                    extras.on_epoch(epoch)
        if state.best:
            module.load_state_dict(state.best)
    rescaled = not are_unit_pixels(given.sample)
    note(module, threat if threat.size else None, threat.box, rescaled=rescaled)
    kept = state.best_epoch or plan.epochs
    return History(tuple(state.epochs), kept, watchdog.overfit_epoch(state.epochs))


def _epoch(
    loss_on: nn.Module,
    net: nn.Module,
    state: State,
    train: Examples,
    objective: Objective,
    plan: Settings,
    advance: Callable[[], object],
) -> dict[str, float]:
    device, dtype = placement(state.model, train.sample)
    steps, done = train.steps(plan.batch_size), len(state.epochs)
    ramp_end = objective.default_ramp if plan.ramp is None else plan.ramp
    total: Tensor = torch.zeros((), device=device)
    seen: list[Batch] = []
    batches = with_own_noise(train.batches(plan.batch_size, shuffle=True), state.backend)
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
    watchdog.check_health(net, mean, joined(seen), done + 1, plan.epochs, steps)
    eps = objective.threat().size * ramp
    return {"loss": mean, "eps": eps, "learning_rate": plan.rate_at(progress)}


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
