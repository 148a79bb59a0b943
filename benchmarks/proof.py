"""The certificates of float32 beside those of float64, image by image. Nothing is timed."""

import torch
from torch import Tensor, nn

from benchmarks.common import cases, header, row
from defend.bounds.margins import certified
from defend.targets.target import examine
from defend.threats.budgets import as_threat


def proved(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    threat = as_threat(model.training_eps).fitted(x)
    with examine(model, x, threat.box) as target:
        return certified(target, x, y, threat)


def main() -> None:
    header("model", "images", "proved", "proved in float64", "proved only in float32")
    for name, model, (x, y) in cases({"certified": 10_000}):
        single = proved(model, x, y)
        # The pixels are made again from their bytes, so that they too are rounded less.
        double = proved(model.double(), torch.round(255 * x).double() / 255, y)
        row(name, len(x), *(int(found.sum()) for found in (single, double, single & ~double)))


if __name__ == "__main__":
    main()
