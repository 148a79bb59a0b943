"""Replaying a training step must change nothing but its speed."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import defend
from defend.backends import graphs
from defend.backends.precision import full_precision
from defend.training.extensions import OBJECTIVES, FromFunction
from defend.training.replay import may_replay

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class Chancy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * random.random()


def hooked(add):
    add(model := nn.Linear(2, 2))
    return model


@pytest.mark.parametrize(
    ("model", "objective", "watched"),
    [
        (nn.Sequential(Chancy(2, 2)), defend.PGD(), False),
        (hooked(lambda m: m.register_forward_hook(print)), defend.PGD(), False),
        (hooked(lambda m: m.register_full_backward_pre_hook(print)), defend.PGD(), False),
        (hooked(lambda m: m.weight.register_hook(print)), defend.PGD(), False),
        (nn.Linear(2, 2), FromFunction(function=lambda model, x, y, threat: 0), False),
        (nn.Linear(2, 2), type("Own", (defend.PGD,), {})(), False),
        (nn.Linear(2, 2), defend.PGD(), True),
    ],
)
def test_the_users_code_is_replayed_only_on_request(model, objective, watched):
    assert not may_replay(None, model, objective, watched)
    assert may_replay(True, model, objective, watched)


def test_our_own_code_is_replayed_unless_refused():
    assert may_replay(None, defend.load("robust"), defend.PGD(), False)
    assert not may_replay(False, defend.load("robust"), defend.PGD(), False)


@pytest.fixture
def replays(monkeypatch):
    """Counts the replays, and makes two runs on a GPU comparable."""
    calls, replay = [], graphs._Graph.__call__
    monkeypatch.setattr(graphs._Graph, "__call__", lambda *a: calls.append(1) or replay(*a))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with full_precision():
        yield calls


def assert_replay_changes_nothing(objective, **job):
    x, y = (t[::80][:115] for t in defend.load_data("mnist-sample"))
    layers = nn.Conv2d(1, 4, 5, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)
    model = nn.Sequential(*layers, nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 10))
    plain, job = copy.deepcopy(model), {"epochs": 2, "batch_size": 10, "seed": 0, "ramp": 0.2} | job
    histories = [
        defend.fit(net, (x, y), objective, replay=replay, device="cuda", **job)
        for net, replay in ((model, True), (plain, False))
    ]
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert histories[0].epochs[-1].loss == pytest.approx(histories[1].epochs[-1].loss)


@on_cuda
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_trains_to_the_same_weights(name, replays):
    assert_replay_changes_nothing(OBJECTIVES[name](), max_grad_norm=1, shift=1)
    assert len(replays) >= 12


@on_cuda
@pytest.mark.parametrize("optimizer", ["sgd", "muon", "powerprop"])
def test_so_does_every_optimizer(optimizer, replays):
    assert_replay_changes_nothing(defend.PGD(steps=1), optimizer=optimizer, focus=0.5)
    assert len(replays) >= 12


def reads_back(model, x, y, threat):
    loss = F.cross_entropy(model(x), y)
    return loss / loss.item()


@on_cuda
@pytest.mark.parametrize(
    "objective", [reads_back, defend.PGD({"linf": 0.1, "l2": 1}, steps=1, union="random")]
)
def test_a_step_that_needs_the_host_is_not_replayed(objective, replays):
    assert_replay_changes_nothing(objective)
    assert not replays
