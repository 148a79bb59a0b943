"""`defend.evaluate` beside standard AutoAttack in each norm: time, and accuracy left."""

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import defend
from benchmarks.common import DEVICE, cases, header, in_batches, right, row, timed
from defend.data.held import Batch

CASES = [
    (defend.Linf(0.3), {"natural": 300, "masked": 300, "pgd": 400, "trades": 100}),
    (defend.L2(2.0), {"natural": 200, "pgd": 200, "pgd-l2": 200}),
    (defend.L1(10), {"natural": 200, "pgd": 200, "pgd-l1": 200}),
]


def best_batch_size(model: nn.Module, data: Batch) -> int:
    """The size at which the model's forward and backward passes are fastest."""

    def gradient(x: Tensor, _: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)[0]

    def seconds(size: int) -> float:
        return min(timed(in_batches, gradient, data, size)[0] for _ in range(3))

    return min((50, 125, 250, 500, 1000), key=seconds)


def autoattack(model: nn.Module, data: Batch, threat: defend.Threat, size: int) -> Tensor:
    """Which images survive."""
    attack = AutoAttack(model, norm=type(threat).__name__, eps=threat.size, seed=0, device=DEVICE)
    return right(model, attack.run_standard_evaluation(*data, batch_size=size)[0], data[1])


def main() -> None:
    header("threat", "model", "images", "AutoAttack", "evaluate", 'effort="full"')
    for threat, sizes in CASES:
        for name, model, data in cases(sizes, threat.name):
            theirs, survived = timed(autoattack, model, data, threat, best_batch_size(model, data))
            cells = [f"{survived.float().mean():.2%}, {theirs:.0f} s"]
            for effort in ("default", "full"):
                ours, report = timed(defend.evaluate, model, data, threat, effort=effort)
                cells.append(f"{report.robust_accuracy:.2%}, {ours:.1f} s ({theirs / ours:.1f}×)")
            row(threat, name, len(survived), *cells)


if __name__ == "__main__":
    main()
