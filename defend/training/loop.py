"""The one training loop."""

import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from defend.backends import ranks
from defend.backends.backend import Backend
from defend.backends.modules import learning, lent, placement
from defend.backends.precision import full_precision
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
from defend.training.augmentation import Augmentation
from defend.training.averaging import Average, copied
from defend.training.history import Epoch, History, Step, Stop
from defend.training.job import identity_of
from defend.training.objectives import Objective
from defend.training.parallel import mean_over_ranks, share_buffers, shared_loss, with_own_noise
from defend.training.settings import Settings
from defend.training.state import Midway, State
from defend.training.updates import Updater

SAVE_SECONDS, _CLOCK_STEPS = 60.0, 20  # within an epoch: how often to save, and to ask the time
_BYTES_A_SECOND = 1 << 22  # of weights: saving more than this would slow training by a tenth
_WATCHED = 256  # examples of each epoch that the watchdog looks at


@dataclass(frozen=True, kw_only=True)
class Extras:
    """The keywords of `defend.fit` that are not settings of a recipe's `[train]` table."""

    validation: Data | None = None
    """Data on which each epoch is probed with FGSM and PGD."""
    probe_eps: Budget | None = None
    """The budget of that probe. By default it is the objective's."""
    seed: int | None = None
    """By default one is drawn from torch's global generator."""
    device: str | torch.device | None = None
    """Where to train. By default that is a GPU, if there is one."""
    resume: str | Path | None = None
    """A file that holds the state of training. The same call goes on from it."""
    on_step: Callable[[Step], object] | None = None
    """Called with each `Step`. Raise `defend.Stop` in it to end training early."""
    on_epoch: Callable[[Epoch], object] | None = None
    """Called with each `Epoch`. It may raise `defend.Stop` too."""
    progress: bool | str = True
    """Whether to show a progress bar, or the title to give it."""


class _Loop:
    """Runs while the model is on its device and in training mode."""

    def __init__(
        self,
        model: nn.Module,
        data: Examples,
        validation: Examples | None,
        objective: Objective,
        plan: Settings,
        extras: Extras,
    ) -> None:
        self.model, self.validation, self.objective = model, validation, objective
        self.plan, self.extras, self.stopped = plan, extras, False
        self.threat, self.probed = objective.threat(), objective.threat(extras.probe_eps)
        self.path = None if extras.resume is None else Path(extras.resume)
        self.backend = Backend(placement(model, data.sample)[0])
        self.net, self.precision = for_training(model, data.sample, self.threat.box, plan.precision)
        for part in filter(None, (data, validation)):
            check_classes(part.labels, self.net.habits.classes)
        self.state = State(model, Updater(model, plan), Average(model, plan.average), self.backend)
        if self.path:
            given = data, validation, objective, plan, extras.seed, self.probed
            self.state.identity = identity_of(model, *given)
        self.loss, self.data = shared_loss(self.net, objective, plan.focus), data.to(self.backend)
        self.augment, self.steps = Augmentation(plan, self.threat.box), data.steps(plan.batch_size)
        self._saved = time.perf_counter()

    def _progress(self, step: int) -> tuple[float, float]:
        """The share of training that is done, and the multiple of the budget that is used."""
        plan, progress = self.plan, (step + 0.5) / (self.plan.epochs * self.steps)
        end = self.objective.default_ramp if plan.ramp is None else plan.ramp
        return progress, plan.overshoot * (min(1.0, progress / end) if end else 1.0)

    def _save(self, place: Midway | None = None) -> None:
        """The state at this `place` within an epoch, or else between two epochs."""
        if self.path:
            now = self.backend.generator_states()
            if place:
                place.generators = now
            self.state.save(self.path, self._opening if place else now, place)
            self._saved = time.perf_counter()

    def _unsaved_for(self, seconds: float) -> bool:
        due = time.perf_counter() - self._saved >= seconds
        return bool(self.path) and ranks.from_first(bool, due)

    def _step(self, x: Tensor, y: Tensor, place: Midway) -> Step:
        state, epoch = self.state, len(self.state.epochs) + 1
        step = (epoch - 1) * self.steps + place.steps
        progress, ramp = self._progress(step)
        x, y = self.augment(x, y, progress)
        loss = state.updater.step(partial(self.loss, x, y, ramp), progress)
        state.average.update(step)
        place.loss.add_(loss, alpha=len(x))
        place.steps, place.examples = place.steps + 1, place.examples + len(x)
        place.eps, place.rate = self.threat.size * ramp, state.updater.rate
        return Step(step + 1, epoch, loss, place.eps, place.rate)

    def _between_steps(self, step: Step, place: Midway) -> None:
        """Call the user back, and save now and then. The state is whole here, even on an error."""
        try:
            if self.extras.on_step is not None:
                self.extras.on_step(step)
        except Stop:
            self.stopped = True
        except BaseException:
            if ranks.count() == 1:
                self._save(place)
            raise
        if place.steps % _CLOCK_STEPS == 0 and self._unsaved_for(SAVE_SECONDS):
            self._save(place)

    def _pass(self, advance: Callable[[], object]) -> tuple[Midway, Batch]:
        """One pass over the data, or the rest of one. Returns its sums and a few examples."""
        device, dtype = placement(self.model, self.data.sample)
        self._opening = self.backend.generator_states()
        place = self.state.midway or Midway(torch.zeros((), device=device), self._opening)
        place.loss, self.state.midway = place.loss.to(device), None
        size, done, start = self.plan.batch_size, place.steps, time.perf_counter() - place.seconds
        seen: list[Batch] = []
        batches = with_own_noise(self.data.batches(size, shuffle=True), self.backend)
        for count, (x, y) in enumerate(batches, 1):
            x, y = self.backend.receive(x, dtype), self.backend.receive(y)
            if len(seen) * size < _WATCHED:
                seen.append((x, y))
            if count == done:  # the batches so far were drawn again only to get to this one
                self.backend.restore_generators(place.generators)
            elif count > done:
                step = self._step(x, y, place)
                place.seconds = time.perf_counter() - start
                advance()
                self._between_steps(step, place)
            if self.stopped:
                break
        return place, joined(seen)

    def _epoch(self, advance: Callable[[], object]) -> Epoch:
        state, plan, number = self.state, self.plan, len(self.state.epochs) + 1
        (place, seen), start = self._pass(advance), time.perf_counter()
        loss = mean_over_ranks(place.loss) / place.examples
        share_buffers(self.model)
        watchdog.check_health(self.net, loss, seen, number, plan.epochs, self.steps)
        with state.average.in_place():
            probes = {}
            if self.validation is not None:
                probes = ranks.from_first(watchdog.probe, self.model, self.validation, self.probed)
            seconds = place.seconds + time.perf_counter() - start
            epoch = Epoch(number, loss, place.eps, place.rate, seconds, **probes)
            if plan.select and all(
                probes[plan.select] >= getattr(e, plan.select) for e in state.epochs
            ):
                state.best, state.best_epoch = copied(self.model), number
        state.epochs.append(epoch)
        state.updater.end_epoch(epoch)
        return epoch

    @property
    def _finished(self) -> bool:
        epochs, plan = self.state.epochs, self.plan
        if self.stopped or len(epochs) >= plan.epochs:
            return True
        if not (plan.patience and plan.select and epochs):
            return False
        scores = [getattr(epoch, plan.select) for epoch in epochs]
        return len(scores) - 1 - scores.index(max(scores)) >= plan.patience

    def run(self, seed: int) -> History:
        state, extras, plan = self.state, self.extras, self.plan
        self.backend.seed(seed)
        if self.path and ranks.from_first(self.path.exists):
            state.restore(self.path)
        title = "training" if extras.progress is True else extras.progress or None
        done = len(state.epochs) * self.steps + (state.midway.steps if state.midway else 0)
        size = sum(weight.nbytes for weight in state.updater.weights)
        pause = min(SAVE_SECONDS, size // _BYTES_A_SECOND)
        self.model.zero_grad()
        with progress_bar(title, plan.epochs * self.steps, done) as bar, suppress(Stop):
            while not self._finished:
                epoch = self._epoch(bar.update)
                self._warn_of_overfitting(epoch)
                if self._finished or self._unsaved_for(pause):
                    self._save()
                shown = {
                    k.removesuffix("_accuracy"): v
                    for k, v in vars(epoch).items()
                    if "acc" in k and v is not None
                }
                bar.set_postfix({"epoch": epoch.epoch, "loss": epoch.loss, **shown}, refresh=False)
                if extras.on_epoch is not None:
                    extras.on_epoch(epoch)
        if final := state.best or state.average.values:
            self.model.load_state_dict(final)
            share_buffers(self.model)
        self.model.zero_grad()
        kept = state.best_epoch or len(state.epochs)
        overfit = watchdog.overfit_epoch(state.epochs)
        return History(tuple(state.epochs), kept, overfit, self.precision, self.backend.environment)

    def _warn_of_overfitting(self, epoch: Epoch) -> None:
        if watchdog.overfit_epoch(self.state.epochs) == epoch.epoch and ranks.rank() == 0:
            kept = (
                "The best epoch is kept."
                if self.plan.select
                else "select='robust_accuracy' keeps the best."
            )
            warnings.warn(
                f"Catastrophic overfitting in epoch {epoch.epoch}: validation accuracy is "
                f"{epoch.fgsm_accuracy:.0%} under FGSM but fell to {epoch.robust_accuracy:.0%} "
                f"under PGD. {kept} A multi-step objective avoids it.",
                stacklevel=3,
            )


def train(
    model: Model, data: Data, objective: Objective, plan: Settings, extras: Extras
) -> History:
    """See `defend.fit`, which adds logging."""
    require(
        extras.validation is not None or not plan.select,
        "select and patience need validation data.",
    )
    given, threat, seed = examples(data, training=True), objective.threat(), extras.seed
    validation = None if extras.validation is None else examples(extras.validation)
    for part in filter(None, (given, validation)):
        threat.box.check(part.extremes)
    check_mixed(given.labels, "the training data")
    if seed is None:
        seed = ranks.from_first(int, torch.randint(2**31, (), device="cpu"))
    module = as_module(model, given.sample)
    backend = Backend.choose(extras.device, *placement(module, given.sample), given.sample.dtype)
    with (
        backend.isolated(),
        nullcontext() if plan.precision == "auto" else full_precision(),
        lent(module, given.sample, backend.device, widen=True),
        learning(module),
    ):
        history = _Loop(module, given, validation, objective, plan, extras).run(seed)
    rescaled = not are_unit_pixels(given.sample)
    note(module, threat if threat.size else None, threat.box, rescaled=rescaled)
    return history
