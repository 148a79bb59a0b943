"""Seconds for every function, reader and command, on inputs that nothing was tuned to."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

import defend
from benchmarks.common import DEVICE, header, row, timed
from defend.models.architectures import mlp, strided

EPS = 0.03
FUNCTIONS = {
    "fit, one epoch": lambda m, x, y: defend.fit(
        m, (x, y), defend.Goodfellow(EPS), epochs=1, progress=False
    ),
    "fgsm": lambda m, x, y: defend.fgsm(m, x, y, EPS),
    "fgsm_sweep": lambda m, x, y: defend.fgsm_sweep(m, (x, y)),
    "iterated_fgsm, 5 steps": lambda m, x, y: defend.iterated_fgsm(m, x, 0, steps=5),
    "pgd, 5 steps": lambda m, x, y: defend.pgd(m, x, y, EPS, steps=5),
    "deepfool": lambda m, x, y: defend.deepfool(m, x, y),
    "to_8bit": lambda m, x, y: defend.to_8bit(m, x, x, y),
    "evaluate, n = 100": lambda m, x, y: defend.evaluate(m, (x, y), EPS, n=100),
}


def resnet() -> nn.Module:
    def stage(before: int, after: int) -> list[nn.Module]:
        entry = nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()
        return [*entry, BasicBlock(after, after)]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stage(3, 16), *stage(16, 32), *head)


def cases(x: Tensor, y: Tensor) -> Iterator[tuple[str, nn.Module, Tensor, Tensor, int]]:
    yield "Fashion-MNIST, CNN", strided((1, 28, 28), 10), x, y, 100_000
    tinted = x[:10_000] * torch.rand(10_000, 3, 1, 1)
    yield "colour, ResNet", resnet(), tinted, y[:10_000], 2_000
    features, labels = defend.load_data("synthetic-200")
    yield "float64 vectors, MLP", mlp((200,), 2, hidden=(64,)).double(), features, labels, 100_000


def functions(fashion: tuple[Tensor, Tensor]) -> None:
    header("data and model", "images", *FUNCTIONS)
    for name, model, x, y, large in cases(*fashion):
        defend.fit(model.to(DEVICE), (x, y), defend.Plain(), epochs=2, progress=False)
        weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        for count in (100, large):
            rows, cells = torch.arange(count) % len(x), []
            for function in FUNCTIONS.values():
                model.load_state_dict(weights)
                cells.append(f"{timed(function, model, x[rows], y[rows])[0]:.2f}")
            row(name, f"{count:,}", *cells)


def readers(x: Tensor, y: Tensor, folder: Path) -> None:
    pixels = (255 * x[:, 0]).round().byte().numpy()
    np.savez(folder / "data.npz", x=pixels, y=y)
    np.savetxt(folder / "data.csv", np.column_stack([y, pixels.reshape(len(y), -1)]), "%d", ",")
    for i, label in enumerate(y.tolist()):
        (folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[i]).save(folder / f"images/{label}/{i}.png")
    for name in ("data.npz", "data.csv", "images"):
        row(
            f"`load_data`, {len(y):,} from `{name}`",
            f"{timed(defend.load_data, folder / name)[0]:.2f}",
        )


def commands(folder: Path) -> None:
    environment = os.environ | {"WANDB_MODE": "offline"}
    for command in (
        "--help",
        "list",
        "train natural data=data.npz model=strided train.epochs=1 --out run",
        "evaluate run --n 100",
        "compare run natural",
        "attack natural images/9/0.png",
        "reproduce linearity --plan",
    ):
        arguments = [sys.executable, "-m", "defend", *command.split()]
        options = {"cwd": folder, "env": environment, "check": True, "capture_output": True}
        row(f"`defend {command}`", f"{timed(subprocess.run, arguments, **options)[0]:.2f}")


def main() -> None:
    torch.manual_seed(0)
    x, y = defend.load_data("fashion-mnist")
    functions((x, y))
    print()
    header("call", "seconds")
    with tempfile.TemporaryDirectory() as folder:
        readers(x[:20_000], y[:20_000], Path(folder))
        commands(Path(folder))


if __name__ == "__main__":
    main()
