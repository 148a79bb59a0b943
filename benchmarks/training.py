"""One epoch of Goodfellow's objective: `defend.fit`, DataLoader + torchattacks, and ART."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchattacks
from art.attacks.evasion import FastGradientMethod
from art.defences.trainer import AdversarialTrainer
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import defend
from benchmarks.common import DEVICE, header, row, timed
from defend.backends.products import linear
from defend.models.blueprint import Blueprint

EPS, BATCH = 0.25, 128


def ours(model: nn.Module, x: Tensor, y: Tensor, **settings: Any) -> None:
    job = {"epochs": 1, "batch_size": BATCH, "progress": False} | settings
    defend.fit(model, (x, y), defend.Goodfellow(EPS), **job)


def usual(model: nn.Module, x: Tensor, y: Tensor) -> None:
    optimizer, attack = torch.optim.Adam(model.parameters()), torchattacks.FGSM(model, EPS)
    for batch in DataLoader(TensorDataset(x, y), BATCH, shuffle=True):
        images, labels = (tensor.to(DEVICE) for tensor in batch)
        perturbed = attack(images, labels)
        loss = (
            F.cross_entropy(model(images), labels) + F.cross_entropy(model(perturbed), labels)
        ) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def art(model: nn.Module, x: Tensor, y: Tensor) -> None:
    """A cheaper objective: half of each batch is replaced."""
    optimizer = torch.optim.Adam(model.parameters())
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), (1, 28, 28), 10, optimizer, clip_values=(0, 1)
    )
    attack = FastGradientMethod(classifier, eps=EPS, batch_size=BATCH)
    trainer = AdversarialTrainer(classifier, attack, ratio=0.5)
    trainer.fit(x.numpy(), F.one_hot(y, 10).numpy(), batch_size=BATCH, nb_epochs=1)


def madry_steps(x: Tensor, y: Tensor, steps: int) -> None:
    model = build("madry")
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    attack = torchattacks.PGD(model, eps=0.3, alpha=0.01, steps=40)
    for images, labels in zip(x.split(50)[:steps], y.split(50), strict=False):
        loss = F.cross_entropy(model(attack(images, labels)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def build(name: str) -> nn.Module:
    return Blueprint(name, (1, 28, 28), 10).build().to(DEVICE)


def product_rate() -> float:
    """The machine's float32 operations a second, in a large product on its best kernel."""
    a = torch.rand(2048, 2048, device=DEVICE)
    return 2 * 2048**3 / min(timed(kernel, a, a)[0] for kernel in (torch.mm, linear) * 5)


def operations(name: str, x: Tensor, y: Tensor) -> float:
    """In the products and convolutions of Goodfellow's objective, for each image."""
    with FlopCounterMode(display=False) as counter:
        defend.Goodfellow(EPS)(build(name), x[:2].to(DEVICE), y[:2].to(DEVICE)).backward()
    return counter.get_total_flops() / 2


def race(trainers: Sequence[Callable[..., None]], name: str, x: Tensor, y: Tensor) -> list[float]:
    """Each trainer's best of three epochs, after a warm-up."""
    for train in trainers:
        train(build(name), x[:256], y[:256])
    rounds = [[timed(train, build(name), x, y)[0] for train in trainers] for _ in range(3)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    x, y = defend.load_data("mnist")
    trainers, rate = [ours, partial(ours, precision="float32"), usual, art], product_rate()
    header(
        "model",
        "images",
        "defend",
        "in float32",
        "of the product rate",
        "DataLoader + torchattacks",
        "ART",
    )
    for name, on_cpu in (("mlp", 30_000), ("lenet", 10_000), ("madry", 2_000)):
        count = on_cpu if DEVICE.type == "cpu" else len(x)
        auto, exact, *peers = race(trainers, name, x[:count], y[:count])
        row(
            *(name, count, f"{auto:.2f} s", f"{exact:.2f} s"),
            f"{operations(name, x, y) * count / exact / rate:.0%}",
            *(f"{s:.2f} s ({s / auto:.1f}×; {s / exact:.1f}× in float32)" for s in peers),
        )
    step = timed(madry_steps, x, y, 10)[0] / 10
    print(f"\nThe product rate is {rate / 1e9:.0f} GFLOP/s.")
    print(f"100 steps of Madry's recipe with torchattacks take {100 * step:.0f} s.")


if __name__ == "__main__":
    main()
