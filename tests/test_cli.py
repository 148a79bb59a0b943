"""The real command line, on a small recipe."""

import json
import os
import re
import subprocess
import sys
import time

import filelock
import pytest
from commands import invoke, python, results

import defend
from defend.commands import train as experiment
from defend.commands.shipped import judgements
from defend.reporting.tracker import Tracker


def test_results_describe_the_saved_models(finished):
    folder, text = finished
    saved, test = results(folder), defend.load_data("mnist-sample", "test")
    assert saved["format"] == 2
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
    assert "2 seeds" in text
    assert text.count("wandb sync") == 1


def test_the_page_is_self_contained_and_keeps_text_as_text(finished):
    page = (finished[0] / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert page.count("and their perturbations") == 2


def test_the_same_command_resumes_to_the_same_weights(finished, recipe, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "log_epoch", interrupt)
        stopped = invoke("train", recipe, "--out", tmp_path)
    assert stopped.exit_code == 130
    assert "same command again" in stopped.output
    with monkeypatch.context() as patch:
        patch.setattr(experiment.Measurement, "take", interrupt)
        invoke("train", recipe, "--out", tmp_path)
    assert defend.load(tmp_path).training_eps == 0.35
    invoke("train", recipe, "--out", tmp_path)
    for run in results(tmp_path)["runs"]:
        assert (tmp_path / run["checkpoint"]).read_bytes() == (
            finished[0] / run["checkpoint"]
        ).read_bytes()
    assert len({path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")}) == 3
    monkeypatch.setattr(experiment, "train", interrupt)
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
        defend.load(folder)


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


def test_a_papers_score_counts_a_claim_where_it_was_judged(tmp_path):
    kept = {
        "wu": {"a": "reproduced", "b": "not run", "c": "not run"},
        "wu.large": {"a": "not run", "b": "differs"},
        "wu2": {"c": "differs"},
    }
    for name, verdicts in kept.items():
        claims = [{"name": claim, "verdict": verdict} for claim, verdict in verdicts.items()]
        (tmp_path / f"{name}.json").write_text(json.dumps({"format": 2, "claims": claims}))
    found = [[c["name"] for c in each["claims"]] for each in judgements(tmp_path / "wu.toml")]
    assert found == [["a", "c"], ["b"]]


def test_a_killed_run_ends_with_the_same_weights(recipe, tmp_path):
    one = tmp_path / "one.toml"
    one.write_text(recipe.read_text().split("[variants")[0])
    arguments = ["train", one, "train.epochs=12", "evaluate.n=1", "--out"]
    command = [sys.executable, "-m", "defend", *map(str, arguments), tmp_path / "killed"]
    quiet = {"stderr": subprocess.DEVNULL, "env": os.environ | {"WANDB_MODE": "disabled"}}
    with subprocess.Popen(command, **quiet) as process:
        while process.poll() is None and not any(tmp_path.glob("killed/*/state.safetensors")):
            time.sleep(0.005)
        process.kill()
    assert not any(tmp_path.glob("killed/*/model.safetensors"))
    for name in ("killed", "unbroken"):
        invoke(*arguments, tmp_path / name)
    killed, unbroken = (path.read_bytes() for path in tmp_path.glob("*/*/model.safetensors"))
    assert killed == unbroken


def test_a_full_disk_after_training_leaves_the_model_whole(finished, recipe, tmp_path, monkeypatch):
    def fsync(_):
        if any(tmp_path.glob("*/model.safetensors")):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        invoke("train", recipe, "--out", tmp_path)
    saved = "plain-seed0/model.safetensors"
    assert (tmp_path / saved).read_bytes() == (finished[0] / saved).read_bytes()


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda m, x, y: defend.fit(m, x, y), "one pair"),
        (lambda m, x, y: defend.fit(m, (x, y), lr=0.1), "Did you mean 'learning_rate'"),
        (lambda m, x, y: defend.fit(m, (x, y), lambda model, x, y: 0), "four arguments"),
        (lambda m, x, y: defend.evaluate(m, "mnist-sample"), "load_data"),
        (lambda m, x, y: defend.fgsm_sweep(m, (x, y), [0.1]).at(0.2), r"only \[0.1\]"),
        (lambda m, x, y: invoke("train", "wong"), "defend reproduce wong"),
    ],
)
def test_a_beginners_mistake_gets_a_hint(mistake, hint, cnn, digits):
    with pytest.raises(defend.DefendError, match=hint):
        mistake(cnn, *digits)


@pytest.mark.parametrize(
    ("typed", "hint"), [("--epochs", "train.epochs=2"), ("--devise", "--device")]
)
def test_an_unknown_option_gets_a_hint(typed, hint):
    done = invoke("train", "fast", typed, 2)
    assert done.exit_code == 2
    assert hint in done.output
