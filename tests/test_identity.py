"""A stored result is reused only for the very same thing, and nothing of the user's is lost."""

import os
import shutil
import xml.dom.minidom
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from commands import invoke, python, results
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import defend
from defend.commands import train
from defend.data import named

pytestmark = pytest.mark.usefixtures("brief")

NET = """
from torch import nn
from parts.blocks import squash

class Net(nn.Linear):
    def __init__(self, bias=True):
        super().__init__(784, 10, bias)

    def forward(self, x):
        return super().forward(squash(x).flatten(1))
"""
SMALL = ["model=mlp", "model.hidden=[8]", "train.epochs=1", "evaluate.n=2"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, unlogged):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)


def write_net(folder=".", squash="x"):
    Path(folder, "parts").mkdir(parents=True, exist_ok=True)
    Path(folder, "net.py").write_text(NET)
    Path(folder, "parts/__init__.py").touch()
    Path(folder, "parts/blocks.py").write_text("from .inner import squash\n")
    Path(folder, "parts/inner.py").write_text(f"def squash(x):\n    return {squash}\n")


def run_of(folder):
    (run,) = results(Path(folder))["runs"]
    return run


def test_an_added_option_or_an_edited_import_is_another_experiment(tiny):
    write_net()
    command = ["train", "natural", "model=net.py:Net", f"data={tiny}", "evaluate.n=1"]
    invoke(*command, "--out", "out")
    with pytest.raises(defend.DefendError, match="model.bias is not set there and False here"):
        invoke(*command, "model.bias=false", "--out", "out")
    write_net(squash="1 - x")
    with pytest.raises(defend.DefendError, match="sha256.imports differs"):
        invoke(*command, "--out", "out")
    invoke(*command, "--out", "other")
    assert run_of("out")["weights_sha256"] != run_of("other")["weights_sha256"]


def test_other_files_under_a_built_in_name_are_another_experiment(monkeypatch):
    sample = named.idx_folder("mnist-sample", "train")
    raw = shutil.copytree(sample, Path("root/MNIST/raw"))
    monkeypatch.setenv("DEFEND_DATA", "root")
    invoke("train", "natural", *SMALL, "--out", "out")
    for file in sample.glob("t10k*"):
        shutil.copy(file, raw / file.name.replace("t10k", "train"))
    with pytest.raises(defend.DefendError, match="sha256.train differs"):
        invoke("train", "natural", *SMALL, "--out", "out")


def test_other_ways_of_measuring_do_not_train_again(tiny, monkeypatch):
    command = ["train", "natural", *SMALL, f"data={tiny}"]
    invoke(*command)
    (folder,) = Path("runs").glob("*-*")
    first = run_of(folder)
    monkeypatch.setattr(train, "train", None)
    invoke(*command, "evaluate.eps=0.01", "evaluate.n=3")
    assert (run_of(folder)["eps"], run_of(folder)["n"]) == (0.01, 3)
    monkeypatch.setattr(train.Measurement, "take", None)
    invoke(*command)
    assert run_of(folder) == first


def test_a_neighbours_unfinished_runs_do_not_hide_its_finished_ones(tiny):
    command = ["train", "natural", *SMALL, f"data={tiny}"]
    invoke(*command, "seeds=[0,1,2,3]", "--out", "runs/first")
    shutil.rmtree("runs/first/natural-seed0")
    Path("runs/first/natural-seed2/model.safetensors").unlink()
    invoke(*command, "seeds=[0,1,2,3]")
    (second,) = Path("runs").glob("natural-*")
    for run in ("natural-seed1", "natural-seed3"):  # a run that is trained again has other times
        histories = (Path(folder, run, "history.json") for folder in ("runs/first", second))
        assert len({history.read_text() for history in histories}) == 1


def test_compare_tells_models_apart_by_their_code(tiny):
    torch.save(nn.Linear(784, 10).state_dict(), "w.pt")
    for folder, squash in (("a", "x"), ("b", "1 - x")):
        write_net(folder, squash)
        given = ["--weights", "w.pt", "--data", tiny, "--n", 3]
        invoke("evaluate", f"{folder}/net.py:Net", *given, "--out", f"{folder}/out")
    command = [
        "compare",
        "a/out",
        "b/out",
        "--factory",
        "b/net.py:Net",
        "--factory",
        "a/net.py:Net",
    ]
    invoke(*command, "--out", "both")
    runs = results(Path("both"))["runs"]
    assert [run["measured_again"] for run in runs] == [False, False]
    assert runs[0]["deepfool"] != runs[1]["deepfool"]
    write_net("b", "x")
    invoke(*command, "--out", "both")
    runs = results(Path("both"))["runs"]
    assert sorted(run["measured_again"] for run in runs) == [False, True]
    assert runs[0]["deepfool"] == runs[1]["deepfool"]


def test_a_factory_needs_weights_unless_it_loads_its_own(tiny):
    write_net()
    Path("own.py").write_text("import defend\ndef make():\n    return defend.load('masked')\n")
    for command in (["evaluate", "net.py:Net"], ["compare", "net.py:Net"]):
        with pytest.raises(defend.DefendError, match="random weights.*--weights"):
            invoke(*command, "--data", tiny)
    invoke("evaluate", "own.py:make", "--data", tiny, "--n", 1, "--out", "out")
    assert run_of("out")["clean_accuracy"] > 0.9
    assert run_of("out")["eps"] == 0.25


@dataclass(frozen=True)
class Holding(defend.Objective):
    function: Any = None

    def loss(self, model, x, y, eps):
        return nn.functional.cross_entropy(model(self.function(x)), y)


def scaled(factor):
    return Holding(0.1, lambda x: factor * x)


class Scaled(nn.Linear):
    def __init__(self, gain=1.0):
        super().__init__(784, 10)
        self.gain = gain

    def forward(self, x):
        return self.gain * super().forward(x.flatten(1))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x, y: {"seed": 1}, "seed"),
        (lambda x, y: {"data": (x.flip(2), y)}, "sha256.train"),
        (lambda x, y: {"data": (x, y.roll(1))}, "sha256.train"),
        (lambda x, y: {"validation": (x, y)}, "sha256.validation"),
        (lambda x, y: {"objective": scaled(3)}, "objective.function"),
        (lambda x, y: {"objective": Holding(0.1, lambda x: x + 2)}, "objective.function"),
        (lambda x, y: {"objective": scaled(torch.tensor(3.0))}, "objective.function"),
        (lambda x, y: {"model": Scaled(2.0)}, "sha256.model"),
    ],
)
def test_fit_resumes_only_its_own_job(change, named, digits):
    def fit(**changes):
        job = {
            "model": Scaled(),
            "data": digits,
            "objective": scaled(torch.tensor(2.0)),
            "seed": 0,
            "epochs": 1,
        }
        return defend.fit(**job | changes, resume="state", progress=False)

    assert fit() == fit()  # the seconds too, so nothing was trained again
    with pytest.raises(defend.DefendError, match=f"another training job: {named}"):
        fit(**change(*digits))


def test_fit_tells_streamed_folds_apart(digits):
    def fit(rows):
        loader = DataLoader(TensorDataset(*digits), 8, sampler=SubsetRandomSampler(rows))
        return defend.fit(Scaled(), loader, epochs=1, resume="state", progress=False)

    assert fit(range(20)) == fit(range(20))
    with pytest.raises(defend.DefendError, match="sha256.train"):
        fit(range(20, 40))


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    """A run on one file of random labels, so that only rows it was trained on can be got right."""
    folder, generator = tmp_path_factory.mktemp("memorised"), np.random.default_rng(0)
    rows = np.c_[generator.integers(8, size=130), generator.normal(size=(130, 90)).round(2)]
    np.savetxt(folder / "rows.csv", rows[:100], "%g", ",")
    data = [f"data={folder / 'rows.csv'}", "data.bounds=none", "data.validation=0"]
    own = ["model=mlp", "train.epochs=30", "evaluate.eps=0.01", "evaluate.n=1"]
    invoke("train", "natural", *data, *own, "--out", folder / "run")
    return folder, rows, [*data, *own]


@pytest.mark.parametrize(
    ("edit", "least"),
    [
        (lambda rows: rows[:101], 20),
        (lambda rows: rows, 20),
        (lambda rows: rows[99::-1], 20),
        (lambda rows: rows[40:100], 6),
    ],
    ids=["one more row", "many more", "reversed", "cut"],
)
def test_an_edited_copy_of_the_training_file_gives_only_held_out_rows(edit, least, memorised):
    folder, rows, _ = memorised
    np.savetxt("copy.csv", edit(rows), "%g", ",")
    invoke("evaluate", folder / "run", "--data", "copy.csv", "--n", 1, "--out", "out")
    assert least <= run_of("out")["intervals"]["clean"]["n"] <= 20
    assert run_of("out")["clean_accuracy"] < 0.5


def test_python_never_tests_on_training_rows_either(memorised):
    path, model = memorised[0] / "rows.csv", defend.load(memorised[0] / "run")
    with pytest.raises(defend.DefendError, match="trained on.*model=model"):
        defend.evaluate(model, defend.load_data(path, "test", bounds=None))
    test, seen = (defend.load_data(path, split, model=model) for split in ("test", "train"))
    assert (len(test[0]), len(seen[0])) == (20, 80)
    assert defend.evaluate(model, test, n=1).clean_accuracy < 0.5
    assert defend.evaluate(model, seen, n=1).clean_accuracy > 0.9


def test_fine_tuning_on_a_longer_file_keeps_the_held_out_rows(memorised):
    folder, rows, settings = memorised
    np.savetxt("longer.csv", rows, "%g", ",")
    tuned = ["data.name=longer.csv", "data.bounds=none", f"model.weights={folder / 'run'}"]
    invoke("train", "natural", *settings, *tuned, "train.epochs=1", "--out", "out")
    assert run_of("out")["test_sha256"] == run_of(folder / "run")["test_sha256"]


def test_a_test_file_that_repeats_the_training_file_is_refused(memorised):
    shutil.copy(memorised[0] / "rows.csv", "again.csv")
    with pytest.raises(defend.DefendError, match="also training examples"):
        invoke("train", "natural", *memorised[2], "data.test=again.csv")


def test_the_users_paths_win_over_shipped_names(tiny, digits):
    invoke("train", "natural", *SMALL, f"data={tiny}", "--out", "robust")
    invoke("evaluate", "robust", "--n", 1, "--out", "a")
    assert run_of("a")["weights_sha256"] == run_of("robust")["weights_sha256"]
    Path("fast").mkdir()
    Path("mnist-sample").mkdir()
    assert len(defend.load_data("mnist-sample", "test")[0]) == 2000
    shutil.copy(tiny, "mnist-sample/test.npz")
    assert defend.load_data("mnist-sample", "test")[0].equal(digits[0])
    invoke("evaluate", "fast", "--data", "mnist-sample", "--n", 1, "--out", "b")
    assert run_of("b")["intervals"]["clean"]["n"] == 40


@pytest.mark.parametrize("name", ["figures/fgsm.svg", "report.html", "natural-seed0/notes.txt"])
def test_out_never_replaces_the_users_files(name, tiny):
    (path := Path("paper", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(defend.DefendError, match=f"already holds {name.split('/')[0]}"):
        invoke("train", "natural", *SMALL, f"data={tiny}", "--out", "paper")
    assert path.read_text() == "mine"


def test_a_figure_that_the_user_has_edited_is_kept(tiny):
    Path("paper/figures").mkdir(parents=True)
    Path("paper/figures/mine.svg").write_text("mine")
    command = ["evaluate", "natural", "--data", tiny, "--n", 1, "--out", "paper"]
    invoke(*command)
    invoke(*command)
    Path("paper/figures/fgsm.svg").write_text("edited")
    with pytest.raises(defend.DefendError, match="figures/fgsm.svg"):
        invoke(*command)
    assert [Path(f"paper/figures/{n}.svg").read_text() for n in ("mine", "fgsm")] == [
        "mine",
        "edited",
    ]


def test_attack_keeps_a_picture_that_has_one_of_its_names():
    for name in ("digit.png", "digit-original.png"):
        Image.new("L", (28, 28)).save(name)
    with pytest.raises(defend.DefendError, match="already holds digit-original.png"):
        invoke("attack", "natural", "digit.png", "--out", ".")


def test_a_checkpoint_on_another_drive(tiny, monkeypatch):
    def relpath(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    with monkeypatch.context() as patch:
        patch.setattr("defend.commands.subject.relpath", relpath)
        invoke("evaluate", "natural", "--data", tiny, "--n", 1, "--out", "out")
    assert Path(run_of("out")["checkpoint"]).is_absolute()
    invoke("compare", "out", "--data", tiny, "--out", "both")
    assert not run_of("both")["measured_again"]


def test_control_characters_stay_text_on_a_windows_console(tiny):
    name = shutil.copy(defend.catalog.checkpoints()["fast"], "a\x1b[31m\x07b.safetensors")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = python("-m", "defend", "evaluate", name, "--data", tiny, "--n", 1, env=environment)
    assert done.returncode == 0, done.stderr
    assert r"a\x1b[31m\x07b" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    figures = list(Path("runs").glob("*/figures/*.svg"))
    assert len([xml.dom.minidom.parse(str(figure)) for figure in figures]) == 5
