"""One training step shared among ranks, with the gradient of one process on the whole batch."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from defend.backends import ranks
from defend.backends.backend import Backend
from defend.data.held import Batch
from defend.training.focus import hardest
from defend.training.objectives import Objective


class _Loss(nn.Module):
    """However many passes an objective makes, DistributedDataParallel sees one."""

    def __init__(self, model: nn.Module, objective: Objective, focus: float) -> None:
        super().__init__()
        self.model, self.objective, self.focus = model, objective, focus

    def forward(self, x: Tensor, y: Tensor, ramp: float) -> Tensor:
        def loss(x: Tensor, y: Tensor) -> Tensor:
            return self.objective(self.model, *hardest(self.model, x, y, self.focus), ramp=ramp)

        # Batch norm needs two rows, so every rank takes the whole of a batch that is too small.
        if ranks.count() == 1 or len(x) < 2 * ranks.count():
            return loss(x, y)
        own = ranks.own_part(len(x))
        # The ranks' gradients are averaged, so each loss is weighted by its share of the batch.
        weight = len(x[own]) * ranks.count() / len(x)
        return weight * loss(x[own], y[own])


def shared_loss(model: nn.Module, objective: Objective, focus: float) -> nn.Module:
    """`loss(x, y, ramp)` on this rank's part of a batch that all ranks hold."""
    loss = _Loss(model, objective, focus)
    return (
        loss if ranks.count() == 1 else DistributedDataParallel(loss, find_unused_parameters=True)
    )


def with_own_noise(batches: Iterable[Batch], backend: Backend) -> Iterator[Batch]:
    """The ranks shuffle alike, draw different noise, and end with the same generator state."""
    if ranks.count() == 1:
        yield from batches
        return
    seed = int(torch.randint(2**31, (), device="cpu"))
    for step, batch in enumerate(batches):
        if step == 0:
            backend.seed(seed + 1 + ranks.rank())
        yield batch
    backend.seed(seed)


def mean_over_ranks(value: Tensor) -> float:
    if ranks.count() > 1:
        dist.all_reduce(value)
    return float(value) / ranks.count()


def share_buffers(model: nn.Module) -> None:
    """Give every rank the first one's batch statistics."""
    for buffer in model.buffers() if ranks.count() > 1 else ():
        dist.broadcast(buffer, 0)
