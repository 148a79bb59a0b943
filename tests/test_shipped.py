"""The shipped recipes and models, under each threat."""

import math

import pytest
from commands import invoke, results

import defend
from defend import L1, L2, Linf


def test_a_union_through_recipes_checkpoints_and_compare(tiny, tmp_path):
    own = [f"data={tiny}", "model=mlp", "model.hidden=[16]", "train.epochs=3", "evaluate.n=4"]
    invoke("train", "fast", *own, "objective.eps={linf=0.3,l2=2,l1=10}", "--out", tmp_path / "a")
    shown = invoke(
        "evaluate", "natural", "--data", tiny, "--n", 4, "--eps", "l2=5/2", "--out", tmp_path / "b"
    )
    assert "L2 2.5" in shown.output
    spec = {"linf": 0.3, "l2": 2, "l1": 10}
    assert defend.load(tmp_path / "a").training_eps == spec
    assert results(tmp_path / "a")["runs"][0]["threat"] == spec
    invoke("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "c")
    for run in results(tmp_path / "c")["runs"]:
        assert run["threat"] == spec | {"l2": 2.5}
        assert run["robust_accuracy"] <= min(share["value"] for share in run["members"].values())
        assert run["deepfool"].keys() == run["members"].keys() == spec.keys()
    assert "robust in L1" in (tmp_path / "c/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "threat", "floor", "ceiling"),
    [
        ("natural", Linf(0.1), 0.77, 0.81),
        ("masked", Linf(0.25), 0, 0),
        ("goodfellow", Linf(0.3), 0.88, 0.92),
        ("fast", Linf(0.35), 0.85, 0.89),
        ("fast", L2(1.5), 0.3, 0.43),  # 0.51 without the stages that fade the image
        ("natural", L1(10), 0.1, 0.2),
        ("goodfellow", L1(4), 0.45, 0.62),  # its threshold hides the best pixels from a gradient
        ("robust", Linf(0.3), 0.93, 0.96),
        ("certified", Linf(0.3), 0.93, 0.96),
    ],
    ids=str,
)
def test_the_shipped_models_robust_accuracy(name, threat, floor, ceiling):
    """On 100 digits. The ceiling fails if an attack weakens, the floor if a model does."""
    data = tuple(t[::20] for t in defend.load_data("mnist-sample", "test"))
    report = defend.evaluate(defend.load(name), data, threat)
    assert floor <= report.robust_accuracy <= ceiling
    assert math.isfinite(report.deepfool[threat.name].median)


def test_pgd_in_l1_begins_wide_enough_to_pass_a_threshold():
    """From twice the budget, it leaves 77 of these 100 digits."""
    x, y = (t[::20] for t in defend.load_data("mnist-sample", "test"))
    model = defend.load("robust-union")
    assert 60 <= (model(defend.pgd(model, x, y, L1(10))).argmax(1) == y).sum() <= 70
