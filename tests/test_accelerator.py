"""What the work costs an accelerator, and which device is chosen. Needs `--accelerator sim`."""

import copy
import sys

import pytest
import torch
from commands import invoke, results
from models import linear
from torch import nn

import defend
from defend.training.extensions import OBJECTIVES

sim = sys.modules.get("second_device")
pytestmark = [pytest.mark.portable, pytest.mark.skipif(not sim, reason="needs the stand-in")]


@pytest.fixture(autouse=True)
def device():
    """Here, as in a user's program, tensors are made on the CPU."""
    sim.counts.clear()
    return torch.device("cpu")


@pytest.fixture
def hundred():
    return tuple(t[::20] for t in defend.load_data("mnist-sample", "test"))


def test_pgd_seldom_waits(hundred):
    model = defend.load("fast").to("sim")
    sim.counts.clear()
    defend.pgd(model, *hundred, restarts=3)
    assert sim.counts["waits"] <= 25
    assert sim.counts["launches"] < 6000  # the restarts run side by side


def test_the_audit_goes_to_the_accelerator_and_keeps_it_busy(hundred):
    model = defend.load("fast")
    on_cpu = defend.evaluate(model, hundred, device="cpu")
    assert not sim.counts
    report = defend.evaluate(model, hundred)
    assert 10_000 < sim.counts["launches"] <= 40_000
    assert sim.counts["waits"] <= 400
    assert report.robust_accuracy <= on_cpu.robust_accuracy
    for norm, found in report.deepfool.items():
        assert found.median == pytest.approx(on_cpu.deepfool[norm].median, rel=0.02)
    assert next(model.parameters()).device == report.adversarial.device == torch.device("cpu")


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_training_step_never_waits(name, noisy_net, digits):
    waits = []
    job = {"epochs": 1, "batch_size": 10, "optimizer": "muon", "affine": 0.1, "shift": 1}
    job |= {"optimizer": "powerprop", "focus": 0.5} if name == "ibp" else {}
    defend.fit(
        noisy_net,
        digits,
        OBJECTIVES[name](),
        on_step=lambda _: waits.append(sim.counts["waits"]),
        **job,
    )
    assert len(waits) == 4
    assert waits[0] == waits[-1] > 0


def test_training_resumes_to_the_same_weights(noisy_net, digits, tmp_path):
    def stop(step):
        if step.step == 3:
            raise KeyboardInterrupt

    job, other = {"epochs": 2, "batch_size": 20, "seed": 1}, copy.deepcopy(noisy_net)
    defend.fit(other, digits, defend.PGD(steps=1), **job)
    with pytest.raises(KeyboardInterrupt):
        defend.fit(
            noisy_net, digits, defend.PGD(steps=1), resume=tmp_path / "s", on_step=stop, **job
        )
    defend.fit(noisy_net, digits, defend.PGD(steps=1), resume=tmp_path / "s", **job)
    assert noisy_net[0].weight.equal(other[0].weight)


def test_the_commands_use_it_unless_told_not_to(tiny, tmp_path, brief):
    small = ["natural", "model=mlp", "model.hidden=[8]", "train.epochs=1", "evaluate.n=2"]
    invoke("train", *small, f"data={tiny}", "--device", "cpu", "--out", tmp_path / "cpu")
    invoke("compare", tmp_path / "cpu", "--n", 3, "--device", "cpu", "--out", tmp_path / "a")
    assert not sim.counts
    invoke("compare", tmp_path / "cpu", "--n", 3, "--out", tmp_path / "b")
    assert results(tmp_path / "b")["runs"][0]["environment"]["hardware"].startswith("sim")


def test_a_device_without_float64_gets_none(cnn, digits, brief, monkeypatch):
    monkeypatch.setattr(sim, "lacking", {torch.float64})
    ranking = defend.compare({"a": cnn, "b": cnn}, digits, [0.01] * 784, n=2, bounds=(0, [1] * 784))
    assert ranking.results["runs"][0]["environment"]["hardware"].startswith("sim")
    wide, data = linear(8, 2).requires_grad_(), (torch.rand(4, 8).double(), [0, 1, 0, 1])
    assert "sim" not in defend.evaluate(wide, data).environment["hardware"]
    assert "sim" not in defend.fit(wide, data, epochs=1).environment["hardware"]
    with pytest.raises(defend.DefendError, match="float64"):
        defend.evaluate(wide, data, device="sim")


def test_a_function_with_tensors_of_its_own_stays_where_they_are(brief):
    weight, x = torch.randn(8, 3), torch.rand(6, 8)
    report = defend.evaluate(lambda x: x @ weight, (x, (x @ weight).argmax(1)), 0.0)
    assert report.robust_accuracy == 1


class Noisy(torch.utils.data.Dataset):
    """Its last feature says whether a worker made the example."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        in_worker = torch.utils.data.get_worker_info() is not None
        return torch.tensor([torch.rand(()), float(in_worker)]), index % 2


@pytest.mark.skipif(sys.platform != "linux", reason="workers are used where they are forked")
def test_streamed_data_gets_workers_and_pinned_memory(monkeypatch):
    seen, pinned = [], []
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(1) or self)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    defend.fit(
        nn.Linear(2, 2), Noisy(), defend.Plain(), epochs=1, augment=lambda x: seen.append(x) or x
    )
    assert seen[0][:, 1].tolist() == [1] * 8
    assert pinned
