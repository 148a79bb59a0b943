"""Real W&B runs, read back from their files."""

import json
import re
from importlib import resources

import pytest
import wandb
import yaml
from commands import Logged, invoke, results
from torch import nn

import defend
from defend.reporting import dashboard
from defend.reporting.summary import fooled_within

SMALL = ["model=mlp", "model.hidden=[8]", "train.epochs=2", "evaluate.n=2"]


@pytest.fixture(scope="module")
def logged(finished):
    return Logged(finished[0], "fgsm-seed0")


def test_every_curve_equals_results_json(finished, logged):
    run = results(finished[0])["runs"][2]
    for name in ("fgsm", "worst_case"):
        for key in ("accuracy", "low", "high"):
            expected = list(zip(run[name]["epsilons"], run[name][key], strict=True))
            assert logged.curve("eps", f"{name}/{key}") == expected
    epochs = run["history"]["epochs"]
    for key in epochs[0].keys() - {"epoch"}:
        curve = logged.curve("epoch", f"{'validation' if 'accuracy' in key else 'train'}/{key}")
        assert curve == [(epoch["epoch"], epoch[key]) for epoch in epochs]
    for norm, found in run["deepfool"].items():
        expected = list(zip(*fooled_within(found), strict=True))
        assert logged.curve("distance", f"deepfool/{norm}_fooled") == expected
        assert logged.summary[f"deepfool/{norm}_median"] == found["median"]
    for key in ("clean_accuracy", "robust_accuracy", "gradient_masking", "train_seconds"):
        assert logged.summary[key] == run[key]
    assert any(key.startswith("deepfool/l2_histogram") for row in logged.history for key in row)
    assert list(logged.folders[0].glob("files/media/images/*.png"))
    assert logged.of("run")[0]["run_group"] == "small/fgsm"


def as_linf(key):
    """A threat's own keys are logged only under that threat."""
    return re.sub("/(l1|l2|union)_", "/linf_", key)


def test_every_panel_shows_keys_that_are_logged(logged):
    workspace = dashboard.workspace("team", "project")
    assert workspace._to_model().spec
    panels = [panel for section in workspace.sections for panel in section.panels]
    assert len(panels) == 22
    for panel in panels:
        if hasattr(panel, "media_keys"):
            (key,) = panel.media_keys
            assert any(name.startswith(key) for row in logged.history for name in row)
        elif hasattr(panel, "metrics"):
            assert as_linf(panel.metrics[0].name) in logged.summary
        elif isinstance(panel.y, list):
            keys = [as_linf(key) for key in panel.y]
            assert all(len(logged.curve(panel.x, key)) > 1 for key in keys)
        else:
            assert {panel.x.name, panel.y.name} <= logged.summary.keys()


def test_a_dashboard_needs_a_login():
    with pytest.raises(defend.DefendError, match="wandb login"):
        invoke("dashboard")


def test_python_logs_the_same_keys_into_the_users_run(logged, digits, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    with wandb.init(dir=tmp_path, settings=wandb.Settings(silent=True, console="off")) as run:
        run.log({"mine": 1}, step=500)
        defend.fit(model, digits, epochs=3, learning_rate=0.1, validation=digits, run=run)
        report = defend.evaluate(model, digits, n=5, run=run)
    own = Logged(tmp_path)
    curves, expected = ({k for row in r.history for k in row if "/" in k} for r in (own, logged))
    assert curves == expected
    assert own.summary["robust_accuracy"] == report.robust_accuracy
    assert {k for k in logged.summary if not k.startswith(("_", "examples"))} <= own.summary.keys()
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("upload", ["", "images,weights"])
def test_own_images_and_weights_are_sent_only_when_asked(upload, tiny, tmp_path):
    invoke("train", "natural", *SMALL, f"data={tiny}", "--upload", upload, "--out", tmp_path)
    assert bool(list(tmp_path.rglob("media/images/*.png"))) == bool(upload)
    assert bool(Logged(tmp_path).of("artifact")) == bool(upload)


def test_the_sweep_file_trains_and_logs_its_metric(tiny, tmp_path, monkeypatch):
    sweep = yaml.safe_load(resources.files("defend.recipes").joinpath("sweep.yaml").read_text())
    chosen = {key: values["values"][-1] for key, values in sweep["parameters"].items()}
    program, *arguments, placeholder = sweep["command"]
    assert (program, placeholder) == ("${program}", "${args_no_hyphens}")
    assert sweep["program"] == "defend"
    swept = [f"{key}={value}" for key, value in chosen.items()]
    invoke(*arguments, *swept, *SMALL, f"data={tiny}", "--out", tmp_path)
    objective = json.loads((tmp_path / "goodfellow-seed0/recipe.json").read_text())["objective"]
    assert all(objective[key.split(".")[1]] == value for key, value in chosen.items())
    assert sweep["metric"]["name"] in Logged(tmp_path).summary


def test_a_client_that_raises_costs_no_result(tiny, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise BrokenPipeError("the service died")

    monkeypatch.setattr(wandb.Run, "log", fail)
    with pytest.warns(UserWarning, match="the service died"):
        invoke("train", "natural", *SMALL, f"data={tiny}", "--out", tmp_path)
    assert len(results(tmp_path)["runs"]) == 1
