"""FGSM at seven values of ε, beside torchattacks and Foolbox at their best batch sizes."""

import foolbox
import torch
import torchattacks
from torch import Tensor, nn

import defend
from benchmarks.common import DEVICE, cases, fastest, header, in_batches, right, row, timed
from defend.data.held import Batch
from defend.targets.margins import soft_margin

EPSILONS = [step / 20 for step in range(7)]


def with_torchattacks(model: nn.Module, data: Batch, size: int) -> Tensor:
    def verdicts(x: Tensor, y: Tensor) -> Tensor:
        attacked = [torchattacks.FGSM(model, eps)(x, y) for eps in EPSILONS]
        return torch.stack([model(images).argmax(1) == y for images in attacked], 1)

    return in_batches(verdicts, data, size)


def with_foolbox(model: nn.Module, data: Batch, size: int) -> Tensor:
    wrapped, attack = foolbox.PyTorchModel(model, (0, 1), DEVICE), foolbox.attacks.FGSM()
    return in_batches(lambda x, y: ~attack(wrapped, x, y, epsilons=EPSILONS)[2].T, data, size)


def plain_float32(model: nn.Module, data: Batch) -> Tensor:
    """How many images survive each ε, on the model itself with torch's own kernels."""

    def sign(x: Tensor, y: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        return torch.autograd.grad(soft_margin(model(x), y).sum(), x)[0].sign()

    (x, y), direction = data, in_batches(sign, data, 128)
    verdicts = [right(model, (x + eps * direction).clamp(0, 1), y) for eps in EPSILONS]
    return (torch.stack(verdicts) & verdicts[0]).sum(1)


def main() -> None:
    header("model", "images", "defend", "torchattacks", "Foolbox", "largest gap to plain float32")
    sizes = {"mlp": 10_000, "natural": 1500, "masked": 1500, "pgd": 5000, "trades": 500}
    for name, model, data in cases(sizes):
        ours, curve = fastest([timed(defend.fgsm_sweep, model, data, EPSILONS) for _ in range(3)])
        batches = (256, 1024, 4096) if name == "mlp" else (32, 128, 512)
        peers = [
            fastest([timed(peer, model, data, size) for size in batches])[0]
            for peer in (with_torchattacks, with_foolbox)
        ]
        gap = (
            (plain_float32(model, data).cpu() - torch.tensor(curve.accuracy) * curve.n).abs().max()
        )
        row(
            name,
            curve.n,
            f"{ours:.2f} s",
            *(f"{s:.2f} s ({s / ours:.1f}×)" for s in peers),
            f"{gap:.0f} images",
        )


if __name__ == "__main__":
    main()
