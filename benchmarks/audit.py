"""`defend.evaluate` beside standard AutoAttack at ε = 0.3: time, and accuracy left."""

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import defend
from benchmarks.common import DEVICE, cases, header, in_batches, right, row, timed
from defend.data.examples import Batch

EPS = 0.3


def best_batch_size(model: nn.Module, data: Batch) -> int:
    """The size at which the model's forward and backward passes are fastest."""

    def gradient(x: Tensor, _: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)[0]

    def seconds(size: int) -> float:
        return min(timed(in_batches, gradient, data, size)[0] for _ in range(3))

    return min((50, 125, 250, 500), key=seconds)


def autoattack(model: nn.Module, data: Batch, size: int) -> Tensor:
    """Which images survive."""
    attack = AutoAttack(model, eps=EPS, seed=0, device=DEVICE)
    return right(model, attack.run_standard_evaluation(*data, batch_size=size)[0], data[1])


def main() -> None:
    header("model", "images", "AutoAttack", "evaluate", 'effort="full"')
    for name, model, data in cases({"natural": 300, "goodfellow": 300, "pgd": 400, "trades": 100}):
        theirs, survived = timed(autoattack, model, data, best_batch_size(model, data))
        cells = [f"{survived.float().mean():.2%}, {theirs:.0f} s"]
        for effort in ("default", "full"):
            ours, report = timed(defend.evaluate, model, data, EPS, effort=effort)
            cells.append(f"{report.robust_accuracy:.2%}, {ours:.1f} s ({theirs / ours:.1f}×)")
        row(name, len(survived), *cells)


if __name__ == "__main__":
    main()
