"""CUDA graphs: record a function's kernels once, and then launch them all with one call.

Python can take longer to launch a small network's kernels than the GPU takes to run them.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Work = Callable[..., Sequence[Any]]
_TRIAL = 2  # this call in a row with like arguments is watched, and the next one recorded


def _watched(work: Work, arguments: Sequence[Any]) -> tuple[Sequence[Any], bool]:
    """The results, and whether the host did not wait for the device or draw numbers of its own."""
    before, drawn = torch.cuda.get_sync_debug_mode(), torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            results = work(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waited = any("called a synchronizing" in str(warning.message) for warning in caught)
    return results, not waited and drawn.equal(torch.get_rng_state())


@contextmanager
def _uncollected() -> Iterator[None]:
    """If the garbage collector freed an old graph during a recording, that would spoil it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Graph:
    def __init__(self, work: Work, arguments: Sequence[Any], device: torch.device) -> None:
        self._given = [a.clone() if isinstance(a, Tensor) else a for a in arguments]
        self._graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile.
        recording = torch.cuda.graph(self._graph, capture_error_mode="thread_local")
        with torch.cuda.device(device), _uncollected(), recording:
            self._results = work(*self._given)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        for own, new in zip(self._given, arguments, strict=True):
            if isinstance(own, Tensor):
                own.copy_(new)
        self._graph.replay()
        return self._results


class Replayed:
    """`work` on tensors and plain values. Each call's results are overwritten by the next.

    Calls whose shapes and plain values keep changing run as usual. So does `work` that needs the
    host. A replay runs no Python, so `work` must launch the same kernels each time.
    """

    def __init__(self, work: Work, device: torch.device) -> None:
        self._work, self._device = work, device
        self._known: dict[tuple[Any, ...], Work | None] = {}  # None: ready to be recorded
        self._last: tuple[Any, ...] = ()
        self._streak = 0

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        kind = tuple((a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments)
        self._last, self._streak = kind, self._streak * (kind == self._last) + 1
        if kind in self._known:
            work = self._known[kind] or _Graph(self._work, arguments, self._device)
            self._known[kind] = work
            return work(*arguments)
        if self._streak < _TRIAL:
            return self._work(*arguments)
        results, alone = _watched(self._work, arguments)
        self._known[kind] = None if alone else self._work
        return results
