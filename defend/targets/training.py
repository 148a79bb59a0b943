"""A user's model as an objective sees it."""

from torch import Tensor, nn

from defend.backends.backend import Backend
from defend.backends.modules import mode, placement
from defend.backends.precision import Precision
from defend.backends.tuning import precision_of
from defend.errors import require
from defend.targets import outputs
from defend.targets.adapter import Adapted, probe
from defend.targets.gradients import needs_straight_through
from defend.targets.straight_through import StraightThrough
from defend.targets.target import noise_like
from defend.threats.box import Box


def for_training(
    model: nn.Module, x: Tensor, box: Box, precision: Precision
) -> tuple[Adapted, str]:
    """The model, tuned and giving logits, and the number format that it will be trained in.

    If it has no input gradient, it gets a `stand_in`.
    """
    x = x.to(*placement(model, x))
    probes = noise_like(x, box.fitted(x))
    plain = Adapted(model, probe(model, probes))
    with mode(model, training=False):
        cut = needs_straight_through(plain, probes)
    tuned = Backend(x.device).tuned(model, probes, outputs.pick, training=precision)
    require(
        precision in ("auto", used := precision_of(tuned, x)),
        f"This model can be trained here only in {used}, not {precision}. Leave precision at auto.",
    )
    net = Adapted(tuned, plain.habits)
    if cut:
        vars(net)["stand_in"] = StraightThrough(plain)
    return net, used
