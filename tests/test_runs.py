"""`defend runs`, and the pages that follow a running experiment."""

import json
import re
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from commands import invoke, python, results

import defend
from defend.commands import live
from defend.reporting import survey

pytestmark = pytest.mark.usefixtures("brief")
SMALL = ["natural", "model=mlp", "model.hidden=[8]", "train.epochs=3", "evaluate.n=3"]


def listed(page):
    text = page.read_text(encoding="utf-8")
    found = json.loads(re.search(r'application/json">(.*)</script>', text)[1])
    return {experiment["name"]: experiment for experiment in found["experiments"]}


@pytest.fixture
def study(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "a/b", ignore=lambda *_: ["wandb"]))


def test_rows_are_methods_with_their_mean_spread_and_differing_settings(study, tmp_path):
    done = python("-X", "importtime", "-m", "defend", "runs", tmp_path, "--seeds")
    assert not re.search("torch|matplotlib|wandb", done.stderr)
    plain, fgsm = listed(tmp_path / "index.html")["a/b"]["rows"]
    runs = results(study)["runs"]
    clean = [run["audited"]["clean"]["value"] for run in runs[:2]]
    assert plain["accuracy"]["clean"] == pytest.approx(
        [statistics.mean(clean), statistics.stdev(clean)]
    )
    assert [seed["accuracy"]["clean"][0] for seed in plain["each"]] == clean
    losses = [run["history"]["epochs"][-1]["loss"] for run in runs[:2]]
    expected = [2, statistics.mean(losses), statistics.stdev(losses)]
    assert plain["curves"]["loss"][-1] == pytest.approx(expected, abs=1e-5)
    assert fgsm["settings"] == ["objective.name=goodfellow", "objective.eps=0.1"]
    assert re.search(rf"plain +finished +2 +0.35 +{statistics.mean(clean):.2%} ±", done.stdout)
    assert "seed 1" in done.stdout


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("experiment.json", "{", "damaged"),
        ("experiment.json", None, "lost its experiment.json"),
        ("experiment.json", '{"format": 9}', "Upgrade defend"),
        ("experiment.json", '{"format": 2, "a": 1}', "lacks part"),
        ("results.json", "", "empty"),
        ("plain-seed1/evaluation.json", '{"format": 2}', "lacks part"),
        ("plain-seed1/history.json", "[]", "damaged"),
        ("plain-seed1/model.safetensors", "\0" * 9, "not a safetensors file"),
        ("plain-seed1/model.safetensors", None, "lost its model"),
    ],
)
def test_damage_is_one_row_with_its_reason(study, tmp_path, file, content, reason):
    shutil.copytree(study, tmp_path / "whole")
    invoke("runs", tmp_path)
    (study / file).unlink() if content is None else (study / file).write_text(content)
    assert reason in invoke("runs", tmp_path).output
    found = listed(tmp_path / "index.html")
    states = [row["state"] for row in found["a/b"]["rows"]]
    assert states == (["finished", "damaged", "finished"] if "/" in file else ["damaged"])
    assert found["whole"]["state"] == "finished"


def test_seeds_that_were_measured_differently_are_not_averaged(study):
    file = study / "plain-seed0/evaluation.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"threat": 0.01}))
    invoke("runs", study)
    row = listed(study / "index.html")["b"]["rows"][0]
    assert (row["state"], row["budget"], row["measured"]) == ("stopped", "0.01", 1)


def test_released_folders_are_listed(tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)
    invoke("runs", tmp_path)
    found = listed(tmp_path / "index.html")
    states = {name: experiment["state"] for name, experiment in found.items()}
    assert states == {"evaluated": "finished", "table": "finished", "study": "stopped"}
    (run,) = results(tmp_path / "table")["runs"]
    assert found["table"]["rows"][0]["accuracy"]["robust"][0] == run["robust_accuracy"]
    assert 0.5 < found["study"]["progress"] < 1


def test_unchanged_files_are_not_read_again(study, tmp_path, monkeypatch):
    before = invoke("runs", tmp_path).output
    with monkeypatch.context() as patch:
        patch.delattr(survey, "read_json")
        assert invoke("runs", tmp_path).output == before
    (tmp_path / ".index.json").write_text("[")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert invoke("runs", tmp_path).output == before


def test_a_users_own_index_is_never_replaced(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("runs/index.html").write_text("mine")
    invoke("train", *SMALL, f"data={tiny}")
    with pytest.raises(defend.DefendError, match="did not write"):
        invoke("runs")
    assert Path("runs/index.html").read_text() == "mine"
    invoke("train", *SMALL, f"data={tiny}", "--out", "elsewhere/out")
    assert not Path("elsewhere/index.html").exists()


def test_training_keeps_its_report_and_the_index_current(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(live, "_PATIENCE", 0)
    seen, update = [], live.Live.update_if_cheap
    pages = [Path("runs/index.html"), Path("runs/out/report.html")]

    def watched(self):
        update(self)
        index, report = (listed(page)["out"] for page in pages)
        assert index["rows"][0]["curves"] == report["rows"][0]["curves"]
        seen.append((index["state"], index["progress"], bool(index["left"])))
        if len(seen) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(live.Live, "update_if_cheap", watched)
    command = ["train", *SMALL, f"data={tiny}", "seeds=[0,1]", "--out", "runs/out"]
    invoke(*command)
    assert seen == [("running", eighths / 8, True) for eighths in (1, 2, 3, 5)]
    assert [listed(page)["out"]["state"] for page in pages] == ["stopped"] * 2
    invoke(*command)
    assert listed(pages[0])["out"]["state"] == "finished"
    assert "<script" not in pages[1].read_text(encoding="utf-8")


def test_time_left_follows_the_pace_of_the_nearest_runs():
    def run(name, *seconds, measured=None):
        epochs = [{"seconds": value} for value in seconds]
        return survey.Run(name, 0, planned=4, epochs=epochs, measured=measured)

    runs = [run("a", 2, 2, 2, 2, measured={"seconds": 5}), run("a"), run("b", 12), run("c")]
    experiment = survey.Experiment(Path(), True, runs, 0)
    assert [*map(experiment.seconds_left, runs)] == [0, 4 * 2 + 5, 3 * 12 + 5, 4 * 4.5 + 5]


def test_compare_takes_a_parent_folder(study, tmp_path):
    invoke("evaluate", study, "--n", 2, "--eps", 0.1, "--out", tmp_path / "again")
    assert (tmp_path / "again/tables/summary.md").read_text(encoding="utf-8").count("\n") == 2 + 2
    shutil.copytree(study, tmp_path / "copy")
    for out in ("first", "second"):  # the second finds the first in the folder
        invoke("compare", tmp_path, "--out", tmp_path / out)
        names = sorted(run["name"] for run in results(tmp_path / out)["runs"])
        assert names == ["fgsm", "plain", "plain"]
    with pytest.raises(defend.DefendError, match="holds no trained model"):
        invoke("compare", study / "figures")


def test_a_failed_run_and_one_that_never_began_say_so(tiny, tmp_path):
    invoke("runs", tmp_path)
    wild = ["data.validation=0", "train.optimizer=sgd", 'grid."train.learning_rate"=[1e30,0.1]']
    with pytest.raises(defend.TrainingError):
        invoke("train", *SMALL, *wild, f"data={tiny}", "--out", tmp_path / "out")
    failed, other = listed(tmp_path / "index.html")["out"]["rows"]
    assert (failed["state"], other["state"]) == ("failed", "not started")
    assert "Lower the learning rate" in failed["damage"]


def test_a_changed_study_trains_only_what_changed(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for rates in ("[0.1,0.01]", "[0.1,0.02]"):
        shown = invoke(
            "train", *SMALL, f"data={tiny}", f'grid."train.learning_rate"={rates}'
        ).output
    assert re.findall(r"rate_([\d.]+)-seed0: 100", shown)[:1] == ["0.02"]
    first, second = (path.read_bytes() for path in tmp_path.glob("runs/*/*_0.1-seed0/history.json"))
    assert first == second
    assert defend.load(re.search(r"load\('(.*)'\)", shown)[1])
    for guess, hint in (
        ("runs", "Name a run, such as"),
        ("runs/natural", "Did you mean runs.natural-"),
    ):
        with pytest.raises(defend.DefendError, match=hint):
            defend.load(guess)
    defend.save(torch.nn.Sequential(torch.nn.Linear(3, 2)), "odd.safetensors")
    with pytest.raises(defend.DefendError, match="odd.safetensors: "):
        invoke("compare", "runs", "odd.safetensors")
