"""Data files and checkpoints."""

import gzip
import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision

import defend
from defend import catalog
from defend.models.architectures import ARCHITECTURES
from defend.models.blueprint import Blueprint
from defend.storage import checkpoint, files

SAMPLE = Path(defend.__file__).parent / "data" / "mnist-sample"
IMAGES = "t10k-images-idx3-ubyte"
HTML = b"<!DOCTYPE html><html>404</html>"


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFEND_DATA", str(tmp_path))
    return shutil.copytree(SAMPLE, tmp_path / "MNIST" / "raw")


def unpack(folder):
    for file in folder.glob("*.gz"):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()


def test_the_sample_is_balanced_and_small(train_set):
    assert train_set[1].bincount().tolist() == [1000] * 10
    assert defend.load_data("mnist-sample", "test")[1].bincount().tolist() == [200] * 10
    assert sum(file.stat().st_size for file in SAMPLE.iterdir()) < 2_000_000


def test_idx_files_read_as_torchvision_reads_them_and_nothing_is_written(raw, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    packed = defend.load_data("mnist", "test")
    assert sorted(tmp_path.rglob("*")) == before
    unpack(raw)
    reference = torchvision.datasets.MNIST(tmp_path, train=False)
    for x, y in (packed, defend.load_data("mnist", "test"), defend.load_data(raw, "test")):
        assert x.equal(reference.data[:, None] / 255)
        assert y.equal(reference.targets)


def test_absent_data_is_downloaded_through_torchvision(tmp_path, monkeypatch, train_set):
    def download(root, download):
        unpack(shutil.copytree(SAMPLE, Path(root) / "MNIST" / "raw"))

    monkeypatch.setenv("DEFEND_DATA", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets, "MNIST", download)
    assert defend.load_data("mnist")[0].equal(train_set[0])
    assert len(list((tmp_path / "MNIST" / "raw").iterdir())) == 4


def test_without_a_network_the_error_says_where_to_put_the_files(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFEND_DATA", str(tmp_path))
    with pytest.raises(
        defend.DefendError, match=r"MNIST.raw.*train-images-idx3-ubyte.*DEFEND_DATA"
    ):
        defend.load_data("mnist")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda good: HTML, "HTML page"),
        (lambda good: b"", "empty"),
        (lambda good: good[:5000], "truncated"),
        (lambda good: gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)), "limit"),
        (lambda good: gzip.compress(struct.pack(">4I", 0x803, 1, 1, 1) + b"0"), "2000 labels"),
    ],
)
def test_a_bad_data_file_is_named(raw, spoil, cause):
    file = raw / f"{IMAGES}.gz"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(defend.DefendError, match=f"{IMAGES}.*{cause}"):
        defend.load_data("mnist", "test")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_checkpoint_rebuilds_its_model(name, tmp_path):
    blueprint, x = Blueprint(name, (3, 20, 24), 2), torch.rand(2, 3, 20, 24)
    model = blueprint.build().eval()
    checkpoint.save(tmp_path / "model.safetensors", model, checkpoint.Card(blueprint, "mine", 0.1))
    state = torch.get_rng_state()
    loaded = defend.load(tmp_path)
    assert state.equal(torch.get_rng_state())
    assert loaded(x).equal(model(x))
    assert (loaded.training, loaded.training_eps) == (False, 0.1)


def with_header(**changes):
    header = {
        "format": 1,
        "model": {"name": "mlp", "shape": [4], "classes": 2},
        "data": "",
        "eps": 0,
    }
    return safetensors.torch.save({"w": torch.ones(1)}, {"defend": json.dumps(header | changes)})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HTML, "HTML page"),
        (with_header()[:-2], "truncated"),
        (with_header(format=3), "Upgrade"),
        (with_header(model={"name": "mlp", "shape": [10**9], "classes": 10**6}), "do not fit"),
        (safetensors.torch.save({"w": torch.ones(1)}), "architecture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_checkpoint_is_named(tmp_path, content, cause):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(defend.DefendError, match=f"bad.safetensors.*{cause}"):
        defend.load(tmp_path / "bad.safetensors")


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    files.write(tmp_path / "kept", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*kept"):
        files.write(tmp_path / "kept", "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_shipped_models_are_accurate_small_and_have_recipes():
    shipped = catalog.checkpoints()
    assert (
        set(shipped)
        == {"natural", "masked", "goodfellow", "fast", "robust", "certified"}
        | {"robust-l2", "robust-union", "robust-fashion"}
        <= set(catalog.recipes())
    )
    assert sum(path.stat().st_size for path in shipped.values()) < 25_000_000
    x, y = defend.load_data("mnist-sample", "test")
    assert defend.load("robust-fashion").training_eps == 0.1
    for name in shipped.keys() - {"robust-fashion"}:
        assert defend.fgsm_sweep(defend.load(name), (x[::4], y[::4]), [0]).accuracy[0] > 0.96
