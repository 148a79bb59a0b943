import math
import shutil

import pytest
import torch
from commands import invoke, results
from models import linear

import defend
from defend.attacks.transfer import transfer
from defend.audit.statistics import holm, mcnemar
from defend.commands import compare
from defend.reporting.record import with_verdicts


@pytest.mark.drawn
def test_stored_figures_are_reused_and_seeds_are_grouped(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(compare.Measurement, "take", None)
    shown = invoke("compare", finished[0], finished[0] / "fgsm-seed0", "--out", tmp_path).output
    assert "2 seeds" in shown
    assert len(results(tmp_path)["runs"]) == 3
    assert (tmp_path / "figures/transfer.svg").exists()


def test_unlike_runs_are_measured_again_on_common_images(finished, tiny, tmp_path):
    other = shutil.copytree(finished[0] / "fgsm-seed0", tmp_path / "other/fgsm-seed0")
    (other / "recipe.json").write_text('{"format": 1}')
    sources = [finished[0] / "fgsm-seed0", other.parent, "fast", "natural"]
    invoke("compare", *sources, "--data", tiny, "--eps", 0.3, "--n", 12, "--out", tmp_path / "out")
    saved = results(tmp_path / "out")
    runs, comparison = saved["runs"], saved["comparison"]
    assert {(r["eps"], r["n"], r["test_sha256"], r["measured_again"]) for r in runs} == {
        (0.3, 12, runs[0]["test_sha256"], True)
    }
    assert runs[0]["name"] == "fast"
    assert {run["name"] for run in runs[1:]} == {"natural", "fgsm-seed0/fgsm", "other/fgsm"}
    for i, run in enumerate(runs):
        assert run["robust_accuracy"] <= min(row[i] for row in comparison["transfer"])
    assert [pair["significant"] for pair in comparison["differences"]] == [True] * 3 + [False] * 3


def test_a_transferred_hit_lowers_the_figures(finished):
    run = results(finished[0])["runs"][0]
    run["images"] |= {"broken_by": ["fgsm", *[None] * 9], "radius": [0.1, *[None] * 9]}
    run["images"] |= {"clean": [1] * 10, "fgsm": [0, *[1] * 9], "robust": [0, *[1] * 9]}
    lowered = with_verdicts(run, "transfer", [[0] * 8 + [1] * 2])
    assert lowered["robust_accuracy"] == lowered["worst_case"]["accuracy"][-1] == 0.2
    assert lowered["worst_case"]["accuracy"][-2] == 0.9
    assert lowered["broken"] == {"fgsm": 1, "transfer": 7}
    assert lowered["gradient_masking"]


def test_transfer_between_linear_models_has_its_closed_form():
    models, x = [linear(6, 1), linear(6, 1)], torch.randn(200, 6, dtype=torch.float64)
    y = (models[0](x)[:, 0] > 0).long()
    side, right = (
        2 * y - 1,
        transfer(models, [x, x], y, defend.Linf(0.2).within(None), None)[:, :, 0] > 0,
    )
    for source, row in zip(models, right, strict=True):
        moved = x - 0.2 * side[:, None] * source.weight.sign()
        for target, found in zip(models, row, strict=True):
            assert found.equal((side * target(moved)[:, 0] > 0) & (side * target(x)[:, 0] > 0))


def test_mcnemar_and_holm():
    assert mcnemar(0, 0) == mcnemar(4, 4) == 1
    assert mcnemar(2, 10) == 2 * sum(math.comb(12, k) for k in range(3)) / 2**12
    assert mcnemar(5100, 4900) == pytest.approx(math.erfc(1.99 / math.sqrt(2)), rel=0.01)
    assert holm([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])


def test_models_for_other_inputs_are_not_ranked(tmp_path):
    own = ["data=synthetic-10", "model=mlp", "train.epochs=1", "evaluate.n=1"]
    invoke("train", "natural", *own, "--out", tmp_path / "run")
    with pytest.raises(defend.DefendError, match="shape"):
        invoke("compare", tmp_path / "run", "natural", "--out", tmp_path / "out")
