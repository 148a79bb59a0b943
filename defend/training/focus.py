"""Spend a step on the examples that still have something to teach.

Late in robust training, a quarter of the examples give nine tenths of the gradient. One clean
forward pass finds them, and costs far less than attacking and learning from the rest.
"""

import math

import torch
from torch import Tensor, nn

from defend.backends.modules import mode
from defend.data.held import Batch
from defend.targets.outputs import classify
from defend.training.crafting import unfading_loss

_BY_CHANCE = 0.25  # of those kept, so that an example that only looks easy is still attacked


def hardest(model: nn.Module, x: Tensor, y: Tensor, share: float) -> Batch:
    """This share of the batch: mostly the examples that are nearest to being misclassified."""
    count = max(2, math.ceil(share * len(x)))  # batch norm needs two
    if count >= len(x):
        return x, y
    with mode(model, training=False), torch.no_grad():
        losses = unfading_loss(torch.cat([classify(model, part) for part in x.split(count)]), y)
    lucky = torch.rand_like(losses).topk(int(_BY_CHANCE * count)).indices
    kept = losses.index_fill(0, lucky, math.inf).topk(count).indices
    return x[kept], y[kept]
