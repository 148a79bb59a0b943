"""A switch for the kernels that pay only on large batches: spectra and oneDNN's products."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from torch import Tensor

_assumed: ContextVar[int | None] = ContextVar("assumed", default=None)


@contextmanager
def as_for(count: int) -> Iterator[None]:
    """Choose kernels as for a batch of this many images, whatever its size."""
    token = _assumed.set(count)
    try:
        yield
    finally:
        _assumed.reset(token)


def avoided() -> AbstractContextManager[None]:
    """Spectra round each pixel differently, so they break the ties of a blank background.

    Either side of a tie gives a true gradient, but FGSM's figure must come from torch's own.
    """
    return as_for(0)


def count(x: Tensor) -> int:
    """The size of batch to choose a kernel for."""
    return len(x) if (assumed := _assumed.get()) is None else assumed
