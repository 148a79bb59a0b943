"""Which training steps may be replayed from a record of their kernels."""

from torch import nn

from defend.backends import ranks
from defend.backends.modules import has_hooks, is_stock
from defend.training.extensions import OBJECTIVES
from defend.training.objectives import Objective


def may_replay(wanted: bool | None, model: nn.Module, objective: Objective, watched: bool) -> bool:
    """Unless it is `wanted`, only a step in which none of the user's Python could have a say.

    It is `watched` if the user is called back after each step, and so could change the model.
    """
    if wanted is None:
        hooked = any(map(has_hooks, model.modules())) or any(
            weight._backward_hooks or weight._post_accumulate_grad_hooks
            for weight in model.parameters()
        )
        ours = is_stock(model) and type(objective) in OBJECTIVES.values()
        wanted = ours and not hooked and not watched
    return wanted and ranks.count() == 1
