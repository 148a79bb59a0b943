"""Files as people save them give the right tensors, or an error that names the deciding setting."""

import argparse
import datetime
import gzip
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from commands import invoke, results
from PIL import Image
from torch import nn

import defend
from defend.data import named
from defend.data.pictures import read_image
from defend.storage.checkpoint import timm_card

pytestmark = pytest.mark.usefixtures("brief")

QUICK = ["model=mlp", "model.hidden=[16]", "train.epochs=20", "evaluate.n=1"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, unlogged):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pixels(forty):
    return (255 * forty[0]).round().flatten(1).numpy()


def table(name, *columns, header=""):
    np.savetxt(
        name, np.column_stack(columns), "%s", ",", header=header, comments="", encoding="utf-8"
    )
    return name


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], atol=1e-6, rtol=0)
    assert found[1].equal(expected[1])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kind", ["digits", "inverted", "noisy edges", "one class", "gzipped"])
def test_the_label_is_found_at_either_end_of_a_row_of_pixels(kind, last, pixels, digits):
    rows, y = pixels.copy(), digits[1].numpy() * (kind != "one class") + 3 * (kind == "one class")
    if kind == "inverted":
        rows = 255 - rows
    if kind == "noisy edges":
        rows = np.maximum(rows, np.random.default_rng(0).integers(0, 40, rows.shape))
    name = table("a.csv.gz" if kind == "gzipped" else "a.csv", *((rows, y) if last else (y, rows)))
    expected = torch.tensor(rows, dtype=torch.float32).view(-1, 1, 28, 28) / 255
    assert_same(defend.load_data(name), (expected, torch.tensor(y)))


def test_an_ambiguous_label_column_is_asked_for():
    name = table("a.csv", [0, 1, 1], [0.5, 0.2, 0.1], [2, 0, 1])
    with pytest.raises(defend.DefendError, match="first and last columns.*--label"):
        defend.load_data(name)
    assert defend.load_data(name, label="first")[1].tolist() == [0, 1, 1]
    assert defend.load_data(name, label="last")[1].tolist() == [2, 0, 1]
    name = table("b.csv", [0.1, 0.2], [0.3, 0.4], ["up", "down"], header="x,y,Heading")
    assert defend.load_data(name, label="heading")[1].tolist() == [1, 0]


def test_one_class_is_never_trained_on(pixels):
    table("a.csv", np.zeros(40), pixels, header="label," + ",".join(f"p{i}" for i in range(784)))
    with pytest.raises(defend.DefendError, match="Every example.*label 0"):
        invoke("train", "natural", "data=a.csv")
    with pytest.raises(defend.DefendError, match="Every example.*label 0"):
        defend.fit(nn.Linear(3, 2), (torch.rand(9, 3), [0] * 9))


@pytest.mark.parametrize("order", ["first", "last"])
def test_the_order_of_colours_in_a_row(order, digits):
    x = (255 * digits[0] * torch.tensor([1, 0.5, 0.2]).view(3, 1, 1)).round()
    rows = (x if order == "first" else x.permute(0, 2, 3, 1)).flatten(1)
    assert_same(defend.load_data(table("a.csv", digits[1], rows)), (x / 255, digits[1]))
    noise = torch.randint(256, (40, 8, 8, 3))
    np.savez("noise.npz", x=noise.flatten(1), y=digits[1])
    with pytest.raises(defend.DefendError, match="order of their channels.*--channels"):
        defend.load_data("noise.npz")
    assert defend.load_data("noise.npz", channels="last")[0].equal(noise.permute(0, 3, 1, 2) / 255)


def test_fractional_pixels_are_scaled_but_large_features_are_not(pixels, digits):
    assert_same(
        defend.load_data(table("a.csv", digits[1], 0.9 * pixels)), (0.9 * digits[0], digits[1])
    )
    assert defend.load_data(table("b.csv", [0, 1], [199.5, 3.25]))[0].max() == 199.5


def test_columns_and_classes_travel_with_the_model():
    a, b, c = np.random.default_rng(0).random((3, 200)).round(3)
    names = np.where(a > 0.6, "Bee", np.where(a > 0.3, "cat", "ant"))
    table("train.csv", a, range(200), b, c, names, header="age,ID,height,weight,Class")
    train = ["data=train.csv", "train.learning_rate=0.05", "train.batch_size=16"]
    invoke("train", "natural", *QUICK, *train, "--out", "run")
    a, names = 0.999 * a[names != "Bee"], np.char.upper(names[names != "Bee"])
    table("later.csv", names, 1 - a, a, a / 2, header="label,Weight,Age,Height")
    invoke("evaluate", "run", "--data", "later.csv", "--n", 1, "--out", "out")
    (run,) = results(Path("out"))["runs"]
    assert run["class_names"] == ["Bee", "ant", "cat"]
    assert run["clean_accuracy"] > 0.85
    table("other.csv", names, a, a, a, header="label,weight,age,width")
    with pytest.raises(defend.DefendError, match="lacks the column 'height'"):
        invoke("evaluate", "run", "--data", "other.csv")
    table("other.csv", ["eel"] * len(a), a, a, a, header="label,weight,age,height")
    with pytest.raises(defend.DefendError, match="class 'eel'"):
        invoke("evaluate", "run", "--data", "other.csv")


def test_a_folder_of_splits_follows_the_training_files_columns():
    Path("data").mkdir()
    table("data/train.csv", [0.1], [0.2], [1], header="a,b,label")
    table("data/test.csv", [1], [0.2], [0.1], header="label,b,a")
    assert_same(defend.load_data("data", "test"), defend.load_data("data", "train"))


@pytest.mark.parametrize(
    ("labels", "numbers"),
    [
        (["cat", "Dog", "Cat ", "cat", "dog", "dog"], [0, 1, 0, 0, 1, 1]),
        (list("aAb"), [1, 0, 2]),
        (["caf\u00e9", "cafe\u0301"], [0, 0]),
    ],
)
def test_letter_case_tells_apart_only_single_letters(labels, numbers):
    name = table("a.csv", labels, np.linspace(0, 1, len(labels)), header="label,x")
    assert defend.load_data(name)[1].tolist() == numbers


def test_named_classes_need_their_order_when_some_are_missing(digits):
    for i in (1, 2):
        Path(f"test/class{i}").mkdir(parents=True)
        image = (255 * digits[0][digits[1] == i][0, 0]).byte().numpy()
        Image.fromarray(image).save(f"test/class{i}/0.png")
    with pytest.raises(defend.DefendError, match="names 2 classes.*--class-names"):
        invoke("evaluate", "natural", "--data", "test")
    names = ",".join(f"class{i}" for i in range(10))
    invoke("evaluate", "natural", "--data", "test", "--class-names", names, "--out", "out")
    assert results(Path("out"))["runs"][0]["clean_accuracy"] == 1
    assert results(Path("out"))["runs"][0]["class_names"] == names.split(",")


@pytest.mark.parametrize(
    "keys",
    [
        ("testX", "testY"),
        ("test_images", "test_labels"),
        ("X-test", "Y-test"),
        ("val_x", "val_y"),
        ("imgs", "classes"),
        ("image", "label"),
        ("Xtest", "ytest"),
    ],
)
def test_npz_keys(keys, digits):
    np.savez("a.npz", **dict(zip(keys, digits, strict=True)))
    assert_same(defend.load_data("a.npz", "test"), digits)


def test_sequences_keep_their_shape_and_oblong_pictures_get_a_channel(digits):
    np.savez("series.npz", x=torch.rand(9, 20, 12), y=np.arange(9))
    np.savez("pictures.npz", x=digits[0][:, 0, :20], y=digits[1])
    assert defend.load_data("series.npz")[0].shape == (9, 20, 12)
    assert defend.load_data("pictures.npz")[0].shape == (40, 1, 20, 28)


def test_idx_by_root_or_by_either_file():
    raw = shutil.copytree(named.idx_folder("mnist-sample", "test"), Path("root/MNIST/raw"))
    for path in ("root", *raw.glob("t10k*")):
        assert_same(defend.load_data(path, "test"), defend.load_data("mnist-sample", "test"))
    shutil.copytree(raw, "root/KMNIST/raw")
    with pytest.raises(defend.DefendError, match="several data sets"):
        defend.load_data("root")


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 255), ("int32", 255), ("uint16", 65535)])
def test_deep_pictures(dtype, white):
    Path("a/0").mkdir(parents=True)
    for i, level in enumerate([0, 255 if white > 255 else 1, white]):
        Image.fromarray(np.full((8, 8), level, dtype)).save(f"a/0/{i}.tif")
    assert (255 * defend.load_data("a")[0][:, 0, 0, 0]).round().tolist() == [0, 1, 255]


def test_no_picture_is_dropped_in_silence():
    Path("a/0/more").mkdir(parents=True)
    for name in ("0/a.jfif", "0/b.JPE", "0/no-suffix", "0/more/c.pjpeg", "loose.jpg"):
        Image.new("L", (8, 8)).save(f"a/{name}", "JPEG")
    Path("a/0/notes.txt").write_text("not a picture")
    with pytest.warns(UserWarning, match="loose.jpg"):
        assert len(defend.load_data("a")[0]) == 4
    Path("a/loose.jpg").unlink()
    Path("a/0/d.svg").write_text("<svg/>")
    with pytest.raises(defend.DefendError, match="d.svg is not an image"):
        defend.load_data("a")


def test_a_damaged_gzip_file_is_named():
    Path("a.csv.gz").write_bytes(gzip.compress(b"1,0.5\n0,0.2\n" * 500)[:-20])
    with pytest.raises(defend.DefendError, match="a.csv.gz.*truncated"):
        defend.load_data("a.csv.gz")


def test_training_on_a_file_never_holds_it_as_floats():
    class Largest(torch.overrides.TorchFunctionMode):
        floats = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.is_floating_point():
                self.floats = max(self.floats, out.numel())
            return out

    x = np.random.default_rng(0).integers(256, size=(20_000, 28, 28), dtype=np.uint8)
    np.savez("a.npz", x=x, y=np.arange(len(x)) % 2)
    with Largest() as largest:
        own = ["model=mlp", "model.hidden=[]", "train.batch_size=1000", "evaluate.n=1"]
        invoke("train", "natural", "data=a.npz", "train.epochs=1", *own, "--out", "out")
    assert largest.floats < x.size / 4


def test_timm_models_get_their_own_preprocessing():
    name, photo = "resnet18.a1_in1k", Image.effect_mandelbrot((333, 250), (-2, -1, 1, 1), 50)
    photo.save("photo.png")
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
    theirs = timm.data.create_transform(**config, normalize=False)(photo.convert("RGB"))
    ours = read_image(Path("photo.png"), (224, 224), timm_card(f"timm:{name}").reading.framing)
    assert torch.tensor(ours).equal(theirs)
    with pytest.raises(defend.DefendError, match="without a classifier"):
        defend.load("timm:vit_small_patch14_dinov2.lvd142m")


@pytest.fixture
def saved():
    Path("net.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.Linear(4, 3))"
    )
    return nn.Sequential(nn.Linear(4, 3))


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: {"state_dict": under("model.", m) | {"loss.weight": torch.ones(3)}},
        lambda m: under("net.backbone.module.", m),
        lambda m: {
            "weights": m.state_dict(),
            "optimizer": torch.optim.SGD(m.parameters()).state_dict(),
        },
        lambda m: m.state_dict() | {"epoch": 3},
        lambda m: {
            "model": m.state_dict(),
            "best": np.float32(1),
            "losses": np.ones(3),
            "n": np.int64(2),
        },
        lambda m: {
            "net": m.state_dict(),
            "args": argparse.Namespace(out=Path("a")),
            "on": datetime.date.min,
        },
    ],
)
def test_weights_as_trainers_save_them(wrap, saved):
    torch.save(wrap(saved), "w.ckpt")
    assert defend.load("net.py:make", weights="w.ckpt")[0].weight.equal(saved[0].weight)


def test_weights_that_are_code_or_ambiguous_are_named(saved):
    with zipfile.ZipFile("script.pt", "w") as archive:  # as older releases of torch wrote it
        for member in ("version", "data.pkl", "constants.pkl"):
            archive.writestr(f"script/{member}", "3")
    torch.save(under("model.", saved) | under("ema.", saved), "twice.pt")
    torch.save(under("body.", saved) | {"head.weight": torch.ones(2, 3)}, "part.pt")
    for name, cause in (("script", "TorchScript"), ("twice", "model. and ema."), ("part", "head")):
        with pytest.raises(defend.DefendError, match=cause):
            defend.load("net.py:make", weights=f"{name}.pt")
