"""The same digits in every form, and bad files by name."""

import gzip
import hashlib
import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
import torchvision
from commands import invoke, results
from PIL import Image

import defend

pytestmark = pytest.mark.usefixtures("brief")

HTML = b"<!DOCTYPE html><html><body>404</body></html>"


@pytest.fixture(scope="module")
def arrays(forty):
    return (255 * forty[0][:, 0]).round().byte().numpy(), forty[1].numpy()


def csv_text(x, y, header=True):
    names = ["label", *(f"pixel{i}" for i in range(x[0].size))]
    rows = [names] * header + [[label, *row.ravel()] for row, label in zip(x, y, strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def as_folder(path, x, y, mode="L", names="0123456789"):
    for i, (image, label) in enumerate(zip(x, y, strict=True)):
        (path / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert(mode).save(path / names[label] / f"digit{i}.PNG")
    (path / ".DS_Store").touch()
    (path / names[y[0]] / "._digit0.png").touch()
    return path


def as_idx(path, x, y, name="t10k-{}.idx{}-ubyte", nested=False):
    for kind, array in (("images", x), ("labels", y.astype(np.uint8))):
        file = (
            path / (f"t10k-{kind}-idx{array.ndim}-ubyte" * nested) / name.format(kind, array.ndim)
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        content = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        content += array.tobytes()
        file.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return path


def as_npz(path, **named):
    np.savez(path / "data.npz", **named)
    return path / "data.npz"


def as_csv(path, text, name="data.csv"):
    (path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path / name


FORMS = {
    "kaggle idx": as_idx,
    "nested idx": lambda p, x, y: as_idx(p, x, y, "t10k-{}-idx{}-ubyte", nested=True),
    "gzipped idx": lambda p, x, y: as_idx(p, x, y, "t10k-{}-idx{}-ubyte.gz"),
    "keras": lambda p, x, y: as_npz(p, x_train=x[:5], y_train=y[:5], x_test=x, y_test=y),
    "floats, channel last": lambda p, x, y: as_npz(p, X=x[..., None] / 255, Y=np.eye(10)[y]),
    "flat": lambda p, x, y: as_npz(p, images=x.reshape(len(x), -1) * 1.0, labels=y[:, None]),
    "csv": lambda p, x, y: as_csv(p, csv_text(x, y)),
    "csv, no header": lambda p, x, y: as_csv(p, csv_text(x, y, header=False)),
    "csv in a folder": lambda p, x, y: as_csv(p, csv_text(x, y), "mnist_test.csv").parent,
    "grey images": as_folder,
    "colour images": lambda p, x, y: as_folder(p / "test", x, y, "RGBA").parent,
    "named classes": lambda p, x, y: as_folder(p, x, y, names="abcdefghij"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_digits_in_every_form(form, arrays, digits, tmp_path):
    x, y = defend.load_data(FORMS[form](tmp_path, *arrays), "test")
    assert x.equal(digits[0])
    assert y.equal(digits[1])


def label_last(text):
    return "\n".join(",".join(reversed(line.split(",", 1))) for line in text.splitlines())


VARIATIONS = {
    "windows": lambda t: "\ufeff" + t.replace("\n", "\r\n"),
    "old mac": lambda t: t.replace("\n", "\r"),
    "semicolons and decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "tabs": lambda t: t.replace(",", "\t"),
    "spaces after commas": lambda t: t.replace(",", ", "),
    "capitals": str.upper,
    "blank rows": lambda t: "\n" + t.replace("\n", "\n\n,,,\n"),
    "title": lambda t: "Measurements, 2024\nExported for the lab,,,\n\n" + t,
    "quoted": lambda t: '"' + t.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "trailing commas": lambda t: t.replace("\n", ",\n"),
    "label last": label_last,
    "savetxt header": lambda t: "# " + label_last(t),
    "index column": lambda t: "".join(f"{i or ''},{r}\n" for i, r in enumerate(t.splitlines())),
    "numbered header": lambda t: "0,1,2,3\n" + t.split("\n", 1)[1],
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_csv_as_people_save_it(variation, tmp_path):
    x, y = np.array([[0.5, -2.25, 3], [1, 0, 4.5], [7, 8, 9]]), [1, 0, 2]
    read = defend.load_data(as_csv(tmp_path, VARIATIONS[variation](csv_text(x, y))), bounds=None)
    assert [part.tolist() for part in read] == [x.tolist(), y]


def test_whole_number_folders_are_the_labels_and_names_agree_across_splits(arrays, tmp_path):
    x, _ = arrays
    numbered = as_folder(tmp_path / "numbers", x[:3], [0, 1, 2], names=["10", "2", "7"])
    assert defend.load_data(numbered)[1].tolist() == [10, 2, 7]
    as_folder(tmp_path / "pets" / "train", x[:3], [0, 1, 2], names=["cat", "dog", "eel"])
    as_folder(tmp_path / "pets" / "val", x[:1], [0], names=["eel"])
    assert defend.load_data(tmp_path / "pets", "test")[1].tolist() == [2]


def test_shape_and_channels_follow_the_model(arrays, digits, tmp_path):
    large = arrays[0].repeat(3, 1).repeat(3, 2)
    x, _ = defend.load_data(as_folder(tmp_path, large, arrays[1]), shape=(3, 28, 28))
    assert (x - digits[0]).abs().mean() < 0.02
    assert x.shape == (40, 3, 28, 28)
    assert defend.load_data("mnist-sample", "test", shape=(784,))[0].shape == (2000, 784)
    wide = defend.load_data(as_npz(tmp_path, x=arrays[0], y=arrays[1]), bounds=(-1, 1))[0]
    assert torch.allclose(wide, 2 * digits[0] - 1, atol=1e-6)


def test_cifar10_is_read_through_torchvision(tmp_path, monkeypatch):
    kind, pixels = torchvision.datasets.CIFAR10, (np.arange(2 * 3072) % 251).astype(np.uint8)
    content = pickle.dumps(
        {"data": pixels.reshape(2, -1), "labels": [3, 9], "label_names": list("abcdefghij")}
    )
    entry = ["batch", hashlib.md5(content).hexdigest()]
    (tmp_path / kind.base_folder).mkdir()
    (tmp_path / kind.base_folder / "batch").write_bytes(content)
    monkeypatch.setenv("DEFEND_DATA", str(tmp_path))
    with pytest.raises(defend.DefendError, match="cifar-10-python"):
        defend.load_data("cifar10")
    monkeypatch.setattr(kind, "train_list", [entry])
    monkeypatch.setattr(kind, "test_list", [entry])
    monkeypatch.setattr(kind, "meta", {"filename": "batch", "key": "label_names", "md5": entry[1]})
    x, y = defend.load_data("cifar10")
    assert (255 * x).round().flatten().tolist() == pixels.tolist()
    assert (x.shape, y.tolist()) == ((2, 3, 32, 32), [3, 9])


def claiming(path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(path / "data.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    return path / "data.npz"


def spoilt(path, spoil):
    file = path if path.is_file() else next(path.glob("*/d*"))
    file.write_bytes(spoil(file.read_bytes()))
    return path


def with_nan(x):
    x = x / 255
    x[2, 3, 4] = np.nan
    return x


BAD = [
    (lambda p, x, y: as_csv(p, HTML), "HTML page"),
    (lambda p, x, y: as_csv(p, HTML, "data.npz"), "HTML page"),
    (lambda p, x, y: spoilt(as_folder(p, x, y), lambda _: HTML), "HTML page"),
    (lambda p, x, y: as_csv(p, ""), "empty"),
    (lambda p, x, y: as_csv(p, "label,a\ncat,1\ndog,2\nTotal,3\n"), "row called Total"),
    (lambda p, x, y: as_csv(p, "label,a,b\n"), "empty"),
    (lambda p, x, y: as_npz(p, x=x[:0], y=y[:0]), "empty"),
    (lambda p, x, y: p, "holds no data"),
    (lambda p, x, y: as_csv(p, csv_text(x, y)[:-99]), "line 41.*truncated"),
    (lambda p, x, y: spoilt(as_npz(p, x=x, y=y), lambda b: b[:9000]), "truncated"),
    (lambda p, x, y: spoilt(as_folder(p, x, y), lambda b: b[:90]), "truncated"),
    (lambda p, x, y: claiming(p, (10**7, 28, 28)), "limit"),
    (lambda p, x, y: as_npz(p, x=with_nan(x), y=y), "NaN.*example 3"),
    (lambda p, x, y: as_npz(p, x=x, y=y - 1), "label -1"),
    (lambda p, x, y: as_npz(p, x=x, y=y + 1), "label is 10"),
    (lambda p, x, y: as_npz(p, x=x, y=y[1:]), "40 inputs"),
    (lambda p, x, y: as_npz(p, x=x[:, :20], y=y), r"takes inputs of shape \(1, 28, 28\)"),
    (lambda p, x, y: as_npz(p, x=x / 255 - 0.13, y=y), "outside the bounds"),
    (lambda p, x, y: as_npz(p, x=x.astype(object), y=y), "pickled"),
    (lambda p, x, y: as_npz(p, pictures=x), "holds pictures"),
    (lambda p, x, y: as_csv(p, "label,a,b\n1,2,3\n1,?,3\n"), "line 3, column 2"),
    (lambda p, x, y: as_csv(p, "a,label,b\n1,2,\n1,2,\n"), "line 1.*missing"),
    (lambda p, x, y: as_csv(p, "kind,a,b\n1,2,3\n1,2,3\n"), "no label column"),
    (lambda p, x, y: as_csv(p, "1,2,3\n0,2,3\nNA,2,3\n"), "such as 'NA'"),
    (lambda p, x, y: as_csv(p, csv_text(x, y).encode("utf-16")), "UTF-8"),
    (lambda p, x, y: as_csv(p, csv_text(x, y), "train.csv").parent, "no test set"),
]


@pytest.mark.parametrize(("make", "cause"), BAD)
def test_bad_data_is_refused_by_name_before_any_work(make, cause, arrays, tmp_path):
    with pytest.raises(defend.DefendError, match=cause):
        invoke("evaluate", "natural", "--data", make(tmp_path, *arrays), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_single_file_is_never_tested_on_its_training_rows(tmp_path):
    """The labels are random, so only rows that were trained on could be got right."""
    generator = np.random.default_rng(0)
    path = as_csv(
        tmp_path, csv_text(generator.normal(size=(100, 90)), generator.integers(5, size=100))
    )
    (tmp_path / "own.toml").write_text(
        f"data = {{ name = '{path}', bounds = 'none', validation = 0 }}\nmodel = 'mlp'\n"
        "objective.eps = 0.01\ntrain.epochs = 30\nevaluate.n = 1"
    )
    invoke("train", tmp_path / "own.toml", "--out", tmp_path / "run")
    invoke("evaluate", tmp_path / "run", "--data", path, "--n", 1, "--out", tmp_path / "again")
    for folder in ("run", "again"):
        (run,) = results(tmp_path / folder)["runs"]
        assert run["intervals"]["clean"]["n"] == 20
        assert run["clean_accuracy"] < 0.5
    assert results(tmp_path / "run")["runs"][0]["history"]["epochs"][-1]["loss"] < 0.1

    path.write_text(path.read_text().replace("\n1,", "\n2,"))
    with pytest.raises(defend.DefendError, match=r"another experiment.*sha256"):
        invoke("train", tmp_path / "own.toml", "--out", tmp_path / "run")
