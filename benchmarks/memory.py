"""Time, and peak memory beyond the inputs and returned images, at 10,000 images and at 100,000."""

import multiprocessing

import torch

import defend
from benchmarks.common import DEVICE, header, peak_bytes, row, timed
from defend.models.architectures import mlp

JOBS = {
    "fit": lambda model, x, y: defend.fit(model, (x, y), epochs=1, progress=False),
    "fgsm_sweep": lambda model, x, y: defend.fgsm_sweep(model, (x, y)),
    "deepfool": lambda model, x, y: defend.deepfool(model, x, y),
    "evaluate": lambda model, x, y: defend.evaluate(model, (x, y), 0.3),
}


def measure(job: str, count: int) -> str:
    x, y = defend.load_data("mnist-sample")
    model = mlp((1, 28, 28), 10, hidden=(32,)).to(DEVICE)
    defend.fit(model, (x, y), defend.Plain(), epochs=1, seed=0, progress=False)
    rows = torch.arange(count) % len(x)
    x, y = x[rows], y[rows]
    before = peak_bytes()
    seconds, result = timed(JOBS[job], model, x, y)
    returned = x.nbytes * hasattr(result, "adversarial")
    return f"{seconds:.1f} s, {max(0, peak_bytes() - before - returned) >> 20} MB"


def main() -> None:
    header("function", "10,000 images", "100,000 images")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job in JOBS:
            row(job, *(pool.apply(measure, (job, n)) for n in (10_000, 100_000)))


if __name__ == "__main__":
    main()
