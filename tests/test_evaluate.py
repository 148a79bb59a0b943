import pytest
import torch
from models import linear, predict
from torch.utils.data import DataLoader, Subset, TensorDataset

import defend
from defend.audit.statistics import wilson
from defend.backends.backend import Backend

pytestmark = pytest.mark.portable


def kinds(report):
    return {finding.kind for finding in report.findings}


def test_wilson_intervals_match_published_values():
    # Newcombe 1998, "Two-sided confidence intervals for the single proportion", method 3.
    for successes, n, low, high in [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611)]:
        found = wilson(successes, n)
        assert (found.low, found.high) == pytest.approx((low, high), abs=1e-4)


@pytest.mark.parametrize("effort", ["default", "full"])
def test_a_linear_models_exact_robust_accuracy_is_found_and_certified(effort):
    model, x = linear(20, 5), torch.rand(200, 20).double()
    y = predict(model, x)
    toward = model.weight - model.weight[y, None]
    corners = (x[:, None] + 0.05 * toward.sign()).clamp(0, 1)
    exact = ((toward * corners).sum(2) + model.bias - model.bias[y, None]).amax(1) <= 0
    report = defend.evaluate(model, (x, y), 0.05, effort=effort)
    assert 0.1 < report.robust_accuracy < 0.9
    assert [attack is None for attack in report.broken_by] == exact.tolist()
    assert report.certified_accuracy == report.robust_accuracy
    assert not report.findings


def test_the_report_is_true_of_the_users_model(cnn, digits, monkeypatch):
    if digits[0].is_cpu:  # elsewhere such blocks would leave no room for work side by side
        monkeypatch.setattr(Backend, "block_values", 1)
        monkeypatch.setattr(Backend, "batch_size", lambda *_: 16)
    x, y = digits
    report = defend.evaluate(cnn, digits, 0.08, n=20)
    x, y = x[report.indices], y[report.indices]
    survived = torch.cat([predict(cnn, image[None]) for image in report.adversarial]) == y
    assert (report.n, report.clean.n, report.fgsm.n) == (20, 40, 40)
    assert report.fgsm == defend.fgsm_sweep(cnn, digits, report.fgsm.epsilons)
    assert 0 < report.robust_accuracy == int(survived.sum()) / 20 < 1
    assert survived.tolist() == [attack is None for attack in report.broken_by]
    assert (report.adversarial - x).abs().max() <= 0.08 + 1e-6
    assert 0 <= report.adversarial.min() <= report.adversarial.max() <= 1
    curve = report.worst_case
    assert curve.accuracy == sorted(curve.accuracy, reverse=True)
    assert curve.at(0.08) == report.robust
    assert curve.at(0).value == int((predict(cnn, x) == y).sum()) / 20
    assert not survived[predict(cnn, defend.pgd(cnn, x, y, 0.08, restarts=3)) != y].any()


def test_every_form_of_data_gives_the_same_report(cnn, digits, brief):
    dataset = TensorDataset(*digits)
    forms = [
        dataset,
        Subset(dataset, range(40)),
        DataLoader(dataset, 7, shuffle=True, drop_last=True),
        DataLoader(dataset, 7, sampler=range(40)),
    ]
    expected = defend.evaluate(cnn, digits, 0.3, n=9)
    for data in forms:
        report = defend.evaluate(cnn, data, 0.3, n=9)
        assert report.fgsm == expected.fgsm
        assert report.adversarial.equal(expected.adversarial)


def test_fgsm_training_is_flagged_for_masking(digits):
    report = defend.evaluate(defend.load("masked"), digits)
    assert report.eps == 0.25
    assert report.fgsm.at(0.25).value > 0.85
    assert report.robust_accuracy < 0.2
    assert report.gradient_masking is True
    assert "not robustness" in str(report)


def test_a_robust_model_is_not(digits, brief):
    report = defend.evaluate(defend.load("fast"), digits, n=12)
    assert report.robust_accuracy > 0.8
    assert report.gradient_masking is False


def test_label_leaking_is_named():
    # The gradient points the wrong way, so FGSM mends the model's mistakes.
    model, x = linear(5, 2), torch.rand(50, 5).double()
    model.bias[:] = -model.weight.sum(1) / 2
    y = predict(model, x)
    y[:20] = 1 - y[:20]
    report = defend.evaluate(model, (x, y), 0.9, surrogate=lambda x: -model(x))
    assert "label_leaking" in kinds(report)
    assert max(report.fgsm.accuracy) == report.clean_accuracy == 0.6
