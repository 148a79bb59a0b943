"""Reduced precision: where it is fast, and keeping it away from verdicts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch

Precision = Literal["auto", "float32", "bfloat16"]


def has_fast_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them it is emulated, slowly."""
    return torch.cpu._is_avx512_bf16_supported()  # torch has no public name for this


@contextmanager
def full_precision(*, without_cudnn: bool = False) -> Iterator[None]:
    """Keep float32 from being rounded to TF32 or bfloat16, whatever the caller allowed.

    Torch has an older and a newer set of flags for this, and reading an older one raises an error
    while the two disagree. So both are set, and both are put back.
    """
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    newer = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn]
    with ExitStack() as restore:
        for flags in newer:
            restore.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
        with suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for flags in newer:
            flags.fp32_precision = "ieee"
        if without_cudnn:
            restore.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """Keep cuDNN from kernels that add in a changing order, and from choosing one by timing."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
