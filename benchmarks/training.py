"""One epoch of Goodfellow's objective: `defend.fit`, DataLoader + torchattacks, and ART."""

import torch
import torch.nn.functional as F
import torchattacks
from art.attacks.evasion import FastGradientMethod
from art.defences.trainer import AdversarialTrainer
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import defend
from benchmarks.common import DEVICE, header, row, timed
from defend.models.blueprint import Blueprint

EPS, BATCH = 0.25, 128


def ours(model: nn.Module, x: Tensor, y: Tensor) -> None:
    defend.fit(model, (x, y), defend.Goodfellow(EPS), epochs=1, batch_size=BATCH, progress=False)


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


def main() -> None:
    x, y = defend.load_data("mnist")
    trainers = ours, usual, art
    header("model", "images", "defend", "DataLoader + torchattacks", "ART")
    for name, count in (("mlp", 30_000), ("lenet", 10_000), ("madry", 2_000)):
        for train in trainers:
            train(build(name), x[:256], y[:256])
        rounds = [
            [timed(t, build(name), x[:count], y[:count])[0] for t in trainers] for _ in range(3)
        ]
        seconds = [min(times) for times in zip(*rounds, strict=True)]
        row(
            name,
            count,
            f"{seconds[0]:.1f} s",
            *(f"{s:.1f} s ({s / seconds[0]:.1f}×)" for s in seconds[1:]),
        )
    step = timed(madry_steps, x, y, 10)[0] / 10
    print(f"\nMadry's recipe with torchattacks: {step:.2f} s a step, {250 * step:.0f} s for 250")


if __name__ == "__main__":
    main()
