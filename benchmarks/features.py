"""Seconds for each norm, plug-in and kind of model, in Python and on the command line.

The data is Fashion-MNIST, which none of them was tuned to.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import defend
from benchmarks.common import DEVICE, header, row, timed
from defend import PGD
from defend.data.held import Batch
from defend.models.architectures import strided
from defend.threats.budgets import as_threat

HERE = "benchmarks.features"
TRAINED, AUDITED, GRIDS = (500, 20_000), (20, 500), (2, 20)
BUDGETS = {"L∞": {"linf": 0.05}, "L2": {"l2": 0.7}, "L1": {"l1": 5}}
BUDGETS["their union"] = {norm: size for spec in BUDGETS.values() for norm, size in spec.items()}
LINF = BUDGETS["L∞"]


def own_objective(model: nn.Module, x: Tensor, y: Tensor, threat: defend.Threat) -> Tensor:
    """The work of `defend.PGD`, so that the difference is what a plug-in costs."""
    worst = defend.maximise(model, x, lambda logits: F.cross_entropy(logits, y), threat)
    return F.cross_entropy(model(worst), y)


def own_attack(model: nn.Module, x: Tensor, y: Tensor, threat: defend.Threat) -> Tensor:
    return threat.sample(x)


class Odd(nn.Sequential):
    """A small CNN, whose input can be made `noisy`, or `rounded` so that it has no gradient."""

    def __init__(self, kind: str = "plain") -> None:
        super().__init__(*strided((1, 28, 28), 10))
        self.kind = kind

    def forward(self, x: Tensor) -> Tensor:
        x = x + 0.1 * torch.randn_like(x) if self.kind == "noisy" else x
        return super().forward((x * 7).round() / 7 if self.kind == "rounded" else x)


def command(*words: object) -> float:
    arguments = [sys.executable, "-m", "defend", *map(str, words)]
    environment = os.environ | {"WANDB_MODE": "disabled"}
    return timed(subprocess.run, arguments, env=environment, check=True, capture_output=True)[0]


def train(data: Path, *words: str) -> float:
    """The command also audits, so it is given a single image for that."""
    job = f"data={data}", "data.validation=0", "model=strided", "train.epochs=1", "evaluate.n=1"
    return command("train", *words, *job, "--out", tempfile.mkdtemp(dir=data.parent))


def listed(spec: dict[str, float]) -> str:
    return ",".join(f"{norm}={size}" for norm, size in spec.items())


def report(name: str, sizes: tuple[int, ...], python: list[float], commands: list[float]) -> None:
    cells = map("{:,}".format, sizes), map("{:.2f}".format, python), map("{:.1f}".format, commands)
    row(name, *(" and ".join(cell) or "n/a" for cell in cells))


def training(x: Tensor, y: Tensor, folder: Path) -> None:
    jobs = {f"in {name}": (spec, False) for name, spec in BUDGETS.items()}
    jobs["as a plug-in"] = LINF, True
    for name, (spec, own) in jobs.items():
        threat = as_threat(spec)
        how = {"objective": own_objective, "eps": threat} if own else {"objective": PGD(threat)}
        fit = partial(defend.fit, **how, epochs=1, progress=False)
        named = f"{HERE}:own_objective" if own else "pgd"
        words = "natural", f"objective={named}", f"objective.eps={{{listed(spec)}}}"
        report(
            f"an epoch of PGD {name}",
            TRAINED,
            [timed(fit, Odd().to(DEVICE), (x[:n], y[:n]))[0] for n in TRAINED],
            [train(folder / f"{n}.npz", *words) for n in TRAINED],
        )


def auditing(weights: dict[str, Tensor], test: Batch, folder: Path) -> None:
    torch.save(weights, folder / "weights.pt")
    jobs = {f"in {name}": ("plain", spec, False) for name, spec in BUDGETS.items()} | {
        "with a plug-in attack": ("plain", LINF, True),
        "of a randomised model": ("noisy", LINF, False),
        "of a model with no gradient": ("rounded", LINF, False),
    }
    for name, (kind, spec, own) in jobs.items():
        (model := Odd(kind).to(DEVICE)).load_state_dict(weights)
        evaluate = partial(defend.evaluate, model, test, spec, attacks=[own_attack] * own)
        words = "evaluate", f"{HERE}:Odd", f"kind={kind}", "--weights", folder / "weights.pt"
        words += "--data", folder / "500.npz", "--eps", listed(spec)
        words += ("--attack", f"{HERE}:own_attack") * own
        report(
            f"the audit {name}",
            AUDITED,
            [timed(evaluate, n=n)[0] for n in AUDITED],
            [command(*words, "--n", n, "--out", tempfile.mkdtemp(dir=folder)) for n in AUDITED],
        )


def grids(folder: Path) -> None:
    seconds = []
    for points in GRIDS:
        sizes = [(i + 1) / 200 for i in range(points)]
        recipe = folder / f"grid{points}.toml"
        recipe.write_text(f'objective = "pgd"\ngrid."objective.eps" = {sizes}', encoding="utf-8")
        seconds.append(train(folder / "500.npz", str(recipe)))
    report("a grid of such epochs, on 500 images", GRIDS, [], seconds)


def main() -> None:
    torch.manual_seed(0)
    x, y = defend.load_data("fashion-mnist")
    test = x[-max(AUDITED) :], y[-max(AUDITED) :]
    model, most = Odd().to(DEVICE), max(TRAINED)
    defend.fit(model, (x[:most], y[:most]), PGD(as_threat(LINF)), epochs=2, progress=False)
    header("work", "images or points", "Python", "command line")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for n in TRAINED:
            splits = {"x_train": x[:n], "y_train": y[:n], "x_test": test[0], "y_test": test[1]}
            np.savez(folder / f"{n}.npz", **splits)
        training(x, y, folder)
        auditing(model.state_dict(), test, folder)
        grids(folder)


if __name__ == "__main__":
    main()
