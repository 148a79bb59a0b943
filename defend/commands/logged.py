"""`defend.fit` and `defend.evaluate`, which log to a W&B run of the user's when given one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from defend.audit import evaluate as evaluation
from defend.audit.report import Report
from defend.backends import ranks
from defend.data.examples import Data
from defend.reporting.record import record_of
from defend.training import loop
from defend.training.history import Epoch, History
from defend.training.objectives import Objective

if TYPE_CHECKING:
    from defend.reporting.tracking import Tracker


def _tracker(run: Any) -> "Tracker":
    from defend.reporting.tracking import Tracker  # imports W&B, which most calls do not need

    return Tracker(run if ranks.rank() == 0 else None)


def fit(
    model: nn.Module,
    data: Data,
    objective: Objective | None = None,
    *,
    run: Any = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    **options: Any,
) -> History:
    """Train `model` in place on all of `data`, by default on Goodfellow's objective.

    `options` are settings such as `epochs`, `batch_size` and `learning_rate`, and `validation`,
    `probe_eps`, `seed`, `device`, `resume` and `progress`; see docs/training.md. `run` is a W&B
    run to log the curves to.
    """
    if run is None:
        return loop.fit(model, data, objective, on_epoch=on_epoch, **options)
    tracker = _tracker(run)

    def log(epoch: Epoch) -> None:
        tracker.log_epoch(epoch)
        if on_epoch:
            on_epoch(epoch)

    history = loop.fit(model, data, objective, on_epoch=log, **options)
    tracker.log_history(history)
    return history


def evaluate(
    model: nn.Module,
    data: Data,
    eps: float | None = None,
    *,
    run: Any = None,
    upload_images: bool = False,
    **options: Any,
) -> Report:
    """Measure `model` against L∞ attacks of size `eps`, by default its training ε or else 0.3.

    `options` are `effort`, `n`, `epsilons`, `bounds`, `seed` and `progress`; see
    docs/evaluation.md. `run` is a W&B run to log the curves to, with examples if `upload_images`.
    """
    report = evaluation.evaluate(model, data, eps, **options)
    if run is not None:
        _tracker(run).log_evaluation(record_of(report), images=upload_images)
    return report
