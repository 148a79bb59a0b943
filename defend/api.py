"""The public interface. Use these names as `defend.NAME`."""

from defend.attacks.deepfool import Found, Status, deepfool
from defend.attacks.eight_bit import to_8bit
from defend.attacks.gradient import fgsm, iterated_fgsm, pgd
from defend.audit.statistics import Accuracy, Curve
from defend.audit.sweep import fgsm_sweep
from defend.backends.ranks import distributed
from defend.claims.measures import Subject
from defend.commands.python import compare, evaluate, fit
from defend.commands.results import Comparison, Report
from defend.errors import DefendError, TrainingError
from defend.models.layers import Contrast, Normalize, Threshold
from defend.recipe.testing import load_data
from defend.storage.loading import load
from defend.storage.loading import save_model as save
from defend.threats.norms import L1, L2, Linf
from defend.threats.threat import Threat
from defend.threats.union import Union
from defend.training.crafting import maximise
from defend.training.extensions import AWP, MART
from defend.training.history import Epoch, History, Step, Stop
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
    "AWP",
    "IBP",
    "L1",
    "L2",
    "MART",
    "PGD",
    "TRADES",
    "Accuracy",
    "Comparison",
    "Contrast",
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
    "Step",
    "Stop",
    "Subject",
    "Threat",
    "Threshold",
    "TrainingError",
    "Union",
    "compare",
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
    "save",
    "to_8bit",
]
