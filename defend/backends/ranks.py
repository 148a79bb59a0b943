"""Several processes under `torchrun`. Outside `distributed()`, each process works alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from defend.errors import DefendError

_PATIENCE = timedelta(hours=2)  # one rank may wait this long while another audits or writes
_together = False


@contextmanager
def _working(*, together: bool) -> Iterator[None]:
    global _together
    before, _together = _together, together
    try:
        yield
    finally:
        _together = before


@contextmanager
def distributed(device: str | torch.device | None = None) -> Iterator[None]:
    """Share training and evaluation among the processes that `torchrun` started, if it did.

    Inside, every process must make the same calls with the same data. `device` is the one that
    those calls name, if they name one.
    """
    start = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if start:
        gpus = torch.cuda.device_count() if str(device or "cuda") == "cuda" else 0
        if gpus:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        # NCCL needs a GPU for each process. Gloo works on any, and on the CPU.
        nccl = dist.is_nccl_available() and gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_PATIENCE)
    try:
        with _working(together=dist.is_initialized()):
            yield
    finally:
        if start:
            dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if _together else 1


def rank() -> int:
    return dist.get_rank() if _together else 0


def own_part(total: int) -> slice:
    """This rank's rows. The parts follow rank order, and hold each row once."""
    return slice(total * rank() // count(), total * (rank() + 1) // count())


def gathered[T](items: list[T]) -> list[T]:
    """Every rank's items, in rank order."""
    if count() == 1:
        return items
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def from_first[T](work: Callable[..., T], *arguments: Any) -> T:
    """Rank 0 alone does the work, since only it may see the files. All get its result or error."""
    if count() == 1:
        return work(*arguments)
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            with _working(together=False):
                outcome = [work(*arguments)]
        except (DefendError, OSError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: T = outcome[0]
    return result
