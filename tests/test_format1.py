"""What the released version stored still opens, compares and resumes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from commands import invoke, results

import defend
from defend.commands import train

pytestmark = pytest.mark.usefixtures("brief")

STORED = Path(__file__).parent / "format1"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def read(path):
    return json.loads(Path(path).read_text())


def test_a_checkpoint_opens_with_its_budget_and_gives_the_stored_figures():
    model, old = defend.load("study/study-seed0"), read("study/study-seed0/evaluation.json")
    data = defend.load_data("mnist-sample", "test")
    assert (model.training_eps, model.training_bounds) == (0.1, (0, 1))
    found = defend.fgsm_sweep(model, data, old["fgsm"]["epsilons"]).accuracy
    assert found == pytest.approx(old["fgsm"]["accuracy"], abs=1e-3)


@pytest.mark.parametrize("out", ["study", None])
def test_a_stopped_study_resumes_in_its_own_folder(out):
    folder = Path(out or shutil.copytree("study", "runs/study-0123abcd"))
    invoke("train", "study.toml", *(["--out", out] if out else []))
    finished, resumed = results(folder)["runs"]
    old = read(STORED / "study/study-seed0/evaluation.json")
    assert finished["weights_sha256"] == old["weights_sha256"]
    assert finished["history"] == old["history"]
    assert read(folder / "study-seed0/measured/format-1.json") == old | {"format": 2}
    first, *later = resumed["history"]["epochs"]
    assert (first["loss"], first["seconds"]) == (1.826802398989899, 0.25199411899995994)
    assert len(later) == 2
    assert finished["images"]["index"] == resumed["images"]["index"]


def test_other_settings_are_still_another_experiment():
    with pytest.raises(defend.DefendError, match="objective.steps is 2 there and 3 here"):
        invoke("train", "study.toml", "objective.steps=3", "--out", "study")
    with pytest.raises(defend.DefendError, match="objective.union"):
        invoke("train", "study.toml", "objective.union=random", "--out", "study")


def test_folders_compare_and_an_evaluation_repeats():
    invoke("compare", "study", "fast", "--out", "a")
    assert [run["name"] for run in results(Path("a"))["runs"]] == ["fast", "study"]
    invoke("compare", "evaluated", "--out", "b")
    before = results(Path("evaluated"))["runs"][0]["clean_accuracy"]
    invoke("evaluate", "study/study-seed0", "--n", 5, "--out", "evaluated")
    for folder in ("b", "evaluated"):
        assert results(Path(folder))["runs"][0]["clean_accuracy"] == before


def test_a_held_out_fifth_is_found_again_in_a_file_that_has_moved():
    invoke("evaluate", "table", "--data", "table.csv", "--n", 1, "--out", "out")
    old, new = (results(Path(folder))["runs"][0] for folder in ("table", "out"))
    assert new["test_sha256"] == old["test_sha256"]


def test_a_finished_run_on_a_users_file_is_not_trained_again(monkeypatch):
    manifest = read("table/experiment.json")
    manifest["table-seed0"]["data"]["name"] = str(Path("table.csv").resolve())
    Path("table/experiment.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(train, "train", None)
    invoke("train", "table.toml", "--out", "table")
    old, new = (results(folder / "table")["runs"][0] for folder in (STORED, Path()))
    assert (new["test_sha256"], new["clean_accuracy"]) == (
        old["test_sha256"],
        old["clean_accuracy"],
    )


def test_a_state_that_fit_saved_resumes():
    data, objective = defend.load_data("table.csv", bounds=None), defend.PGD(0.1, bounds=None)
    job = {"seed": 0, "resume": "fit.safetensors", "progress": False}
    with pytest.raises(defend.DefendError, match="train.epochs is 2 there"):
        defend.fit(torch.nn.Linear(3, 2), data, objective, epochs=3, **job)
    history = defend.fit(torch.nn.Linear(3, 2), data, objective, epochs=2, **job)
    assert history.epochs[0].loss == 0.9465641784667969
