"""The public interface. Use these names as `defend.NAME`."""

from defend.attacks.deepfool import Found, Status, deepfool
from defend.attacks.eight_bit import to_8bit
from defend.attacks.gradient import fgsm, iterated_fgsm, pgd
from defend.audit.report import Report
from defend.audit.sweep import fgsm_sweep
from defend.backends.ranks import distributed
from defend.commands.logged import evaluate, fit
from defend.data.sources import load_data
from defend.errors import DefendError, TrainingError
from defend.models.layers import Normalize, Threshold
from defend.storage.checkpoint import load
from defend.training.objectives import (
    IBP,
    PGD,
    TRADES,
    Goodfellow,
    Noise,
    Objective,
    Plain,
    RandomFGSM,
)

__all__ = [
    "IBP",
    "PGD",
    "TRADES",
    "DefendError",
    "Found",
    "Goodfellow",
    "Noise",
    "Normalize",
    "Objective",
    "Plain",
    "RandomFGSM",
    "Report",
    "Status",
    "Threshold",
    "TrainingError",
    "deepfool",
    "distributed",
    "evaluate",
    "fgsm",
    "fgsm_sweep",
    "fit",
    "iterated_fgsm",
    "load",
    "load_data",
    "pgd",
    "to_8bit",
]
