"""Models from a user's code, weights that other programs saved, and image files."""

import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from commands import invoke, results
from models import predict
from PIL import Image

import defend

pytestmark = pytest.mark.usefixtures("brief")

CODE = """
from pathlib import Path
from torch import nn

Path(__file__).with_name("ran").touch()

def make(Width=8):
    return nn.Sequential(nn.Linear(784, Width), nn.BatchNorm1d(Width), nn.Linear(Width, 10))

def broken():
    return 1 / 0
"""


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "net.py").write_text(CODE)
    return f"{tmp_path / 'net.py'}:make"


def prefixed(prefix):
    return lambda state: {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        prefixed(""),
        prefixed("module."),
        prefixed("module._orig_mod."),
        lambda state: {"epoch": 3, "state_dict": prefixed("_orig_mod.")(state)},
    ],
)
def test_state_dicts_as_people_save_them(wrap, factory, digits, tmp_path, monkeypatch):
    original, x = defend.load(factory), digits[0].flatten(1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(wrap(original.state_dict()), tmp_path / "weights.pt")
    torch.manual_seed(1)
    loaded = defend.load(factory, weights=tmp_path / "weights.pt", mean=0.1, std=0.3)
    assert torch.allclose(loaded(x), original((x - 0.1) / 0.3), atol=1e-6)


def test_a_module_in_the_working_folder_with_safetensors(factory, tiny, tmp_path, monkeypatch):
    (tmp_path / "my_networks.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    model, (x, y) = defend.load(factory), defend.load_data(tiny, "test", shape=(784,))
    defend.fit(model, (x, y), defend.Plain(), epochs=5, learning_rate=0.05, progress=False)
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")
    arguments = ["my_networks:make", "--weights", "w.safetensors", "--data", tiny, "--n", 2]
    invoke("evaluate", *arguments, "--std", "2", "--out", "out")
    expected = int((predict(model, x / 2) == y).sum()) / 40
    assert results(tmp_path / "out")["runs"][0]["clean_accuracy"] == expected
    invoke("compare", "out", "--factory", "my_networks:make", "--out", "both")
    assert not results(tmp_path / "both")["runs"][0]["measured_again"]


def test_a_folder_runs_only_code_that_the_user_names(factory, tiny, tmp_path):
    own = [f"model={factory}", "model.Width=5", "model.mean=0.13", f"data={tiny}", "evaluate.n=2"]
    invoke("train", "natural", *own, "--out", tmp_path / "run")
    # The same folder, as somebody else might hand it over.
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/net.py").write_text(CODE)
    file = tmp_path / "run/natural-seed0/model.safetensors"
    with safetensors.safe_open(file, "pt") as opened:
        header = json.loads(opened.metadata()["defend"])
    header["model"]["name"] = f"{tmp_path / 'theirs/net.py'}:make"
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(weights, file, {"defend": json.dumps(header)})
    for command in ("evaluate", "compare"):
        with pytest.raises(defend.DefendError, match=r"theirs.net.py:make"):
            invoke(command, tmp_path / "run", "--out", tmp_path / "out")

    invoke("evaluate", factory, "--weights", tmp_path / "run", "--n", 2, "--out", tmp_path / "out")
    assert not (tmp_path / "theirs/ran").exists()
    before, after = (results(tmp_path / name)["runs"][0] for name in ("run", "out"))
    assert before["fgsm"] == after["fgsm"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: torch.nn.Linear(2, 2), "could run code"),
        (lambda: {"state_dict": {}, "args": argparse.ArgumentTypeError()}, "could run code"),
        (lambda: {"0.weight": torch.ones(8, 700)}, "lacks 0.bias"),
        (lambda: [1, 2], "no state dict"),
        (lambda: b"<html>Sign in</html>", "HTML page"),
        (lambda: b"PK\x03\x04", "truncated"),
    ],
)
def test_bad_weights_are_named(content, cause, factory, tmp_path):
    file, content = tmp_path / "weights.pth", content()
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(defend.DefendError, match=f"weights.pth.*{cause}"):
        defend.load(factory, weights=file)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("net.py:mak", "Did you mean 'make'"),
        ("net.py:broken", "ZeroDivisionError"),
        ("nets.py:make", "no file"),
        ("absent_module:make", "No module"),
        ("timm:hf-hub:somebody/model", "Unknown timm model"),
    ],
)
def test_a_bad_factory_is_named(name, cause, factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(defend.DefendError, match=cause):
        defend.load(name)


def test_timm_models_take_raw_pixels(tmp_path):
    original, x = timm.create_model("test_resnet").eval(), torch.rand(2, 3, 32, 32)
    torch.save(original.state_dict(), tmp_path / "weights.pt")
    mean, std = (torch.tensor(original.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    loaded = defend.load("timm:test_resnet", weights=tmp_path / "weights.pt")
    assert torch.allclose(loaded(x), original((x - mean) / std), atol=1e-6)


def pixels(path):
    return torch.tensor(np.asarray(Image.open(path)))[None, None]


@pytest.mark.parametrize(
    ("options", "levels", "target"),
    [
        (["--eps", "0.3"], 76, None),
        (["--method", "deepfool"], 255, None),
        (["--method", "deepfool", "--norm", "inf"], 76, None),
        (["--target", 8, "--step-size", 0.003, "--steps", 150], 115, 8),
    ],
)
def test_what_attack_reports_is_true_of_the_saved_file(options, levels, target, digits, tmp_path):
    digit = Image.fromarray((255 * digits[0][0, 0]).round().byte().numpy())
    digit.convert("RGB").resize((90, 84)).save(tmp_path / "digit.jpg")
    invoke("attack", "natural", tmp_path / "digit.jpg", *options, "--out", tmp_path / "out")
    (record,) = results(tmp_path / "out")["images"]
    before, after = (
        pixels(tmp_path / "out" / record["files"][k]) for k in ("original", "adversarial")
    )
    confidence, label = defend.load("natural")(after / 255).softmax(1)[0].max(0)
    assert record["success"]
    assert record["original"]["class"] == digits[1][0] != label == record["adversarial"]["class"]
    assert target in (None, label)
    assert record["adversarial"]["confidence"] == pytest.approx(confidence.item())
    assert round(255 * record["linf"]) == (after.int() - before).abs().max() <= levels
    assert Image.open(tmp_path / "out" / record["files"]["picture"]).width == 900


def test_a_failed_attack_says_so(digits, tmp_path):
    Image.fromarray((255 * digits[0][0, 0]).byte().numpy()).save(tmp_path / "digit.png")
    invoke("attack", "fast", tmp_path / "digit.png", "--eps", "1/255", "--out", tmp_path / "out")
    assert not results(tmp_path / "out")["images"][0]["success"]
