"""The real command line, on a small recipe."""

import json
import os
import re
import socket
import subprocess
import sys

import filelock
import pytest
from typer.testing import CliRunner

import defend
from defend.cli import app
from defend.experiment import run as experiment
from defend.reporting.tracking import Tracker

RECIPE = """
description = "<script>alert(1)</script>"
data = { name = "mnist-sample", validation = 50 }
model = { name = "mlp", hidden = [16] }
train = { epochs = 2, batch_size = 256, learning_rate = 0.01 }
evaluate = { n = 10, eps = 0.35 }
[variants.plain]
objective = "plain"
seeds = [0, 1]
[variants.fgsm]
objective.eps = 0.1
"""


def python(*arguments, **keywords):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **keywords
    )


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("work") / "small.toml"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="module")
def finished(recipe):
    """The output folder and terminal text of a user who is not logged in to W&B."""
    environment = {k: v for k, v in os.environ.items() if k != "WANDB_MODE"}
    environment["WANDB_BASE_URL"] = "http://127.0.0.1:9"
    done = python("-m", "defend", "train", recipe, cwd=recipe.parent, env=environment)
    assert done.returncode == 0, done.stderr
    (folder,) = (recipe.parent / "runs").iterdir()
    return folder, done.stdout


def test_results_describe_the_saved_models(finished):
    folder, text = finished
    saved, test = results(folder), defend.load_data("mnist-sample", "test")
    assert saved["format"] == 1
    assert [(run["name"], run["seed"]) for run in saved["runs"]] == [
        ("plain", 0),
        ("plain", 1),
        ("fgsm", 0),
    ]
    for run in saved["runs"]:
        report = defend.evaluate(defend.load(folder / run["checkpoint"]), test, n=10)
        assert run["fgsm"]["epsilons"] == [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35]
        assert run["fgsm"]["accuracy"] == report.fgsm.accuracy
        assert (run["clean_accuracy"], run["robust_accuracy"]) == (
            report.clean_accuracy,
            report.robust_accuracy,
        )
        assert run["deepfool"]["l2"]["median"] == pytest.approx(report.deepfool["l2"].median)
        assert f"{run['clean_accuracy']:.2%}" in text
    assert "plain, 2 seeds" in text
    assert text.count("wandb sync") == 1


def test_the_page_is_self_contained_and_keeps_text_as_text(finished):
    page = (finished[0] / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert len(re.findall(r"\d → \d", page)) == 3 * (8 + 1) * 5


def test_wandb_holds_the_same_curves(finished):
    folder, _ = finished
    run = results(folder)["runs"][2]
    (logged,) = (folder / "wandb").glob(
        f"offline-run-*-{(folder / 'wandb/fgsm-seed0.id').read_text()}"
    )
    lines = python("-m", "wandb", "leet", "inspect", "--json", logged).stdout.splitlines()
    records = [json.loads(line) for line in lines]

    history = [record["history"]["item"] for record in records if "history" in record]
    for name in ("fgsm", "worst_case"):
        curve = [
            (row["eps"], row[f"{name}/accuracy"]) for row in history if f"{name}/accuracy" in row
        ]
        assert curve == list(zip(run[name]["epsilons"], run[name]["accuracy"], strict=True))
    losses = [(row["epoch"], row["train/loss"]) for row in history if "train/loss" in row]
    assert losses == [(epoch["epoch"], epoch["loss"]) for epoch in run["history"]["epochs"]]
    updates = [record["summary"].get("update", {}) for record in records if "summary" in record]
    summary = {key: value for update in updates for key, value in update.items()}
    assert summary["robust_accuracy"] == run["robust_accuracy"]
    assert any(key.startswith("deepfool/l2_histogram") for row in history for key in row)
    assert list(logged.glob("files/media/images/*.png"))


def test_the_same_command_resumes_to_the_same_weights(finished, recipe, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "log_epoch", interrupt)
        stopped = invoke("train", recipe, "--out", tmp_path)
    assert stopped.exit_code == 130
    assert "same command again" in stopped.output
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "measure", interrupt)
        invoke("train", recipe, "--out", tmp_path)
    assert defend.load(tmp_path).training_eps == 0.35
    invoke("train", recipe, "--out", tmp_path)
    for run in results(tmp_path)["runs"]:
        assert (tmp_path / run["checkpoint"]).read_bytes() == (
            finished[0] / run["checkpoint"]
        ).read_bytes()
    assert len({path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")}) == 3
    monkeypatch.setattr(experiment, "fit", interrupt)
    assert invoke("train", recipe, "--out", tmp_path).exit_code == 0


def test_a_folder_is_never_shared(finished, recipe):
    folder, _ = finished
    with pytest.raises(defend.DefendError, match=r"train.epochs is 2 there and 3 here"):
        invoke("train", recipe, "train.epochs=3", "--out", folder)
    with pytest.raises(defend.DefendError, match="another experiment"):
        invoke("train", recipe, "model=lenet", "--out", folder)
    with pytest.raises(defend.DefendError, match="another experiment"):
        invoke("evaluate", folder / "fgsm-seed0", "--out", folder)
    with (
        filelock.FileLock(folder / ".lock"),
        pytest.raises(defend.DefendError, match="Another process"),
    ):
        invoke("train", recipe, "--out", folder)
    with pytest.raises(defend.DefendError, match="3 models"):
        invoke("evaluate", folder)


def test_evaluate(finished, tmp_path):
    invoke("evaluate", finished[0] / "fgsm-seed0", "--eps", "102/255", "--n", 5, "--out", tmp_path)
    (run,) = results(tmp_path)["runs"]
    assert (run["eps"], run["n"], run["data"]) == (0.4, 5, "mnist-sample")
    assert run["clean_accuracy"] == results(finished[0])["runs"][2]["clean_accuracy"]
    assert (tmp_path / run["checkpoint"]).is_file()


def test_an_error_is_one_line_and_a_failure(tmp_path):
    done = python("-m", "defend", "train", "goodfelow", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr == "Error: Unknown recipe or file 'goodfelow'. Did you mean 'goodfellow'?\n"


@pytest.mark.parametrize(("command", "shown"), [("--help", "evaluate"), ("list", "quickstart")])
def test_help_and_list_do_not_import_torch(command, shown):
    done = python("-X", "importtime", "-m", "defend", command)
    assert shown in done.stdout
    assert "torch" not in done.stderr


def test_an_unreachable_wandb_costs_no_result(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        environment = os.environ | {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": url,
            "WANDB_API_KEY": "0" * 40,
        }
        arguments = ["evaluate", "natural", "--data", "mnist-sample", "--n", 2, "--out", tmp_path]
        done = python("-m", "defend", *arguments, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "wandb sync" in done.stdout
    assert results(tmp_path)["runs"][0]["clean_accuracy"] > 0.98
