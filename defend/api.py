"""The public interface. Use these names as `defend.NAME`."""

from defend.attacks.deepfool import Found, Status, deepfool
from defend.attacks.eight_bit import to_8bit
from defend.attacks.gradient import fgsm, iterated_fgsm, pgd
from defend.audit.report import Report
from defend.audit.statistics import Accuracy, Curve
from defend.audit.sweep import fgsm_sweep
from defend.backends.ranks import distributed
from defend.commands.python import evaluate, fit
from defend.errors import DefendError, TrainingError
from defend.models.layers import Normalize, Threshold
from defend.recipe.testing import load_data
from defend.storage.checkpoint import load
from defend.threats.norms import L1, L2, Linf
from defend.threats.threat import Threat
from defend.threats.union import Union
from defend.training.crafting import maximise
from defend.training.history import Epoch, History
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
    "L1",
    "L2",
    "PGD",
    "TRADES",
    "Accuracy",
    "Curve",
    "DefendError",
    "Epoch",
    "Found",
    "Goodfellow",
    "History",
    "Linf",
    "Noise",
    "Normalize",
    "Objective",
    "Plain",
    "RandomFGSM",
    "Report",
    "Status",
    "Threat",
    "Threshold",
    "TrainingError",
    "Union",
    "deepfool",
    "distributed",
    "evaluate",
    "fgsm",
    "fgsm_sweep",
    "fit",
    "iterated_fgsm",
    "load",
    "load_data",
    "maximise",
    "pgd",
    "to_8bit",
]
