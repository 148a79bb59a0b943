"""Every tensor is made on the device of the model or data."""

import copy
from functools import partial

import pytest
import torch
from models import Wrapped

import defend
from defend.training.extensions import OBJECTIVES

pytestmark = pytest.mark.usefixtures("brief")
CALLS = {
    "fgsm": lambda m, x, y: defend.fgsm(m, x, norm=2, target=3),
    "iterated": lambda m, x, y: defend.iterated_fgsm(m, x, 3, steps=3),
    "pgd": lambda m, x, y: defend.pgd(m, x, y, steps=3, restarts=2),
    "deepfool": lambda m, x, y: defend.deepfool(m, x, y).adversarial,
    "paper": lambda m, x, y: defend.deepfool(m, x, bounds=None, refine=0, candidates=None).distance,
    "8 bits": lambda m, x, y: defend.to_8bit(m, x, 1 - x, y, 0.1).pixels,
    "evaluate": lambda m, x, y: defend.evaluate(m, (x, y), 0.03, n=3).adversarial,
}


@pytest.mark.portable
@pytest.mark.parametrize("name", CALLS)
def test_attacks_make_no_tensor_on_the_default_device(name, cnn, digits):
    model, x, y = cnn, digits[0][::8], digits[1][::8]
    expected = CALLS[name](model, x, y)
    with torch.device("meta"):
        found = CALLS[name](model, x, y)
    assert found.device == x.device
    assert x.is_cuda or found.equal(expected)


@pytest.mark.portable
@pytest.mark.parametrize("name", OBJECTIVES)
def test_training_makes_no_tensor_on_the_default_device(name, device, noisy_net, digits, tmp_path):
    before, data = copy.deepcopy(noisy_net), torch.utils.data.TensorDataset(*digits)
    job = {"epochs": 1, "batch_size": 16, "validation": digits, "device": device, "progress": False}
    with torch.device("meta"):
        for _ in range(2):
            defend.fit(noisy_net, data, OBJECTIVES[name](), resume=tmp_path / "state", **job)
    assert not noisy_net[0].weight.equal(before[0].weight)


def test_batches_shrink_when_memory_runs_out(cnn, digits):
    def small_memory(x):
        if len(x) > 6:
            raise torch.OutOfMemoryError("out of memory")
        return x

    found, expected = (
        defend.deepfool(model, *digits) for model in (Wrapped(cnn, before=small_memory), cnn)
    )
    assert found.status.equal(expected.status)
    assert found.distance.median().isclose(expected.distance.median(), rtol=0.01)


@pytest.mark.portable
def test_verdicts_are_the_cpus_whatever_the_precision_settings(cnn, forty, device, request):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "tf32"
    with torch.autocast("cuda" if device.type == "cuda" else "cpu"):
        curve, found = defend.fgsm_sweep(cnn, forty), defend.deepfool(cnn, *forty)
    assert curve.accuracy == pytest.approx(defend.fgsm_sweep(cnn.cpu(), forty).accuracy, abs=1 / 39)
    assert (cnn(found.adversarial).argmax(1) != forty[1]).all()


def test_attacks_hold_cudnn_to_repeatable_kernels_and_then_let_go(cnn, forty, monkeypatch):
    cudnn, seen = torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "benchmark", True)
    cnn.register_forward_hook(lambda *_: seen.add((cudnn.deterministic, cudnn.benchmark)))
    defend.fgsm(cnn, *forty)
    assert seen == {(True, False)}
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_training_keeps_torchs_tf32_flags_unless_float32_is_asked_for(precision, cnn, forty):
    def look(_):
        seen.add(torch.backends.cudnn.allow_tf32)

    seen = set()
    defend.fit(cnn, forty, epochs=1, precision=precision, on_step=look)
    assert seen == {precision == "auto"}
    assert torch.backends.cudnn.allow_tf32
