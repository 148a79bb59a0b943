"""Time, and peak memory beyond the inputs and returned images, at 10,000 images and at 100,000."""

import copy
import multiprocessing

import torch
from torch import nn

import defend
from benchmarks.common import DEVICE, forget_peak, header, peak_bytes, row, timed
from defend.models.architectures import mlp

JOBS = {
    "fit": lambda model, x, y: defend.fit(model, (x, y), epochs=1, progress=False),
    "fgsm_sweep": lambda model, x, y: defend.fgsm_sweep(model, (x, y)),
    "deepfool": lambda model, x, y: defend.deepfool(model, x, y),
    "evaluate": lambda model, x, y: defend.evaluate(model, (x, y), 0.3),
}


def measure(job: str, model: nn.Module, count: int) -> str:
    """In a process that has done nothing else but load its libraries on a few images."""
    (x, y), model = defend.load_data("mnist-sample"), model.to(DEVICE)
    rows = torch.arange(count) % len(x)
    inputs, labels = x[rows], y[rows]
    JOBS[job](copy.deepcopy(model), x[:8], y[:8])
    forget_peak()
    before = peak_bytes()
    seconds, result = timed(JOBS[job], model, inputs, labels)
    returned = inputs.nbytes * hasattr(result, "adversarial")
    return f"{seconds:.1f} s, {max(0, peak_bytes() - before - returned) >> 20} MB"


def main() -> None:
    header("function", "10,000 images", "100,000 images")
    model = mlp((1, 28, 28), 10, hidden=(32,))
    defend.fit(model, defend.load_data("mnist-sample"), defend.Plain(), epochs=1, seed=0)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job in JOBS:
            row(job, *(pool.apply(measure, (job, model, n)) for n in (10_000, 100_000)))


if __name__ == "__main__":
    main()
