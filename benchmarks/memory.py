"""Peak memory beyond the inputs and the returned images, at 10,000 images and at 100,000."""

import multiprocessing
import resource

import torch

import defend
from benchmarks.common import header, row
from defend.models.architectures import mlp


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB


def working_megabytes(job: str, count: int) -> int:
    torch.manual_seed(0)
    model = mlp((1, 28, 28), 10, hidden=(32,))
    x, y = torch.rand(count, 1, 28, 28), torch.randint(10, (count,))
    before, returned = peak_bytes(), 0
    if job == "fgsm_sweep":
        defend.fgsm_sweep(model, (x, y))
    elif job == "deepfool":
        returned = defend.deepfool(model, x, y).adversarial.nbytes
    else:
        returned = defend.evaluate(model, (x, y), 0.3).adversarial.nbytes
    return (peak_bytes() - before - returned) >> 20


def main() -> None:
    header("function", "10,000 images", "100,000 images")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job in ("fgsm_sweep", "deepfool", "evaluate"):
            row(job, *(f"{pool.apply(working_megabytes, (job, n))} MB" for n in (10_000, 100_000)))


if __name__ == "__main__":
    main()
