"""Run by each rank under torchrun, and once alone, for test_distributed.py."""

import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import defend
from defend.backends import ranks
from defend.training import loop

OBJECTIVES = {
    "plain": defend.Plain(),
    "goodfellow": defend.Goodfellow(0.1),
    "predicted": defend.Goodfellow(0.1, labels="predicted"),
    "ibp": defend.IBP(0.01),
}


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 3, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(192, 10)
    ).double()


def outcomes():
    x, y = (tensor[::47] for tensor in defend.load_data("mnist-sample", "test"))  # 43 images
    found = {}
    for name, objective in OBJECTIVES.items():
        model = small_model()
        settings = {"epochs": 1, "batch_size": 43, "optimizer": "sgd", "learning_rate": 0.1}
        history = defend.fit(model, (x, y), objective, device="cpu", progress=False, **settings)
        found[name] = [*model.state_dict().values(), history.epochs[0].loss]
    for n in (1, 11):
        report = defend.evaluate(defend.load("natural").double(), (x.double(), y), 0.3, n=n)
        found[f"audit of {n}"] = [
            *(report.clean.n, report.n, report.fgsm.accuracy, report.indices),
            *(vars(distances) for distances in report.deepfool.values()),
            report.adversarial.sub(x[report.indices]).abs().amax((1, 2, 3)).le(0.3001),
        ]
    return found


def awkward():
    """A weight that no pass uses, and batch norm on a last batch with one row for each rank."""
    model = small_model().append(nn.BatchNorm1d(10).double())
    model[0].unused = nn.Parameter(torch.ones(1).double())
    data = tuple(tensor[:19] for tensor in defend.load_data("mnist-sample"))
    for objective in (defend.PGD(0.05), defend.Goodfellow(0.05)):
        defend.fit(model, data, objective, epochs=2, batch_size=8, device="cpu", progress=False)
    return model.state_dict()


def resumed(folder):
    """The weights of an unbroken run, and of one that stopped and went on."""

    def stop(step):
        if step.step == 10:
            raise InterruptedError

    loop.SAVE_SECONDS, loop._CLOCK_STEPS = 0, 2  # so it goes on from within the second epoch
    data = tuple(tensor[::50] for tensor in defend.load_data("mnist-sample"))
    job = {"epochs": 3, "batch_size": 33, "seed": 0, "validation": data, "progress": False}
    job |= {"optimizer": "muon", "average": 0.9, "affine": 0.1}
    models = [
        small_model().insert(1, nn.BatchNorm2d(3).double()).append(nn.Linear(10, 10).double())
        for _ in range(3)
    ]
    defend.fit(models[0], data, defend.PGD(0.05), **job)
    # Each rank has a folder of its own, as on several machines.
    job |= {"resume": folder / f"rank{ranks.rank()}" / "state"}
    with suppress(InterruptedError):
        defend.fit(models[1], data, defend.PGD(0.05), on_step=stop, **job)
    defend.fit(models[2], data, defend.PGD(0.05), **job)
    return models[0].state_dict(), models[2].state_dict()


if __name__ == "__main__":
    with defend.distributed("cpu"):
        out = Path(sys.argv[1])
        torch.save((outcomes(), resumed(out), awkward()), out / f"{ranks.rank()}.pt")
