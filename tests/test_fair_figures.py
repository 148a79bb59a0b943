"""Each figure is about the images and the budget that the user means."""

import copy

import pytest
import torch
from commands import invoke, results
from models import Wrapped, linear, predict
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, TensorDataset

import defend
from defend.audit.findings import from_ledger
from defend.audit.ledger import Ledger
from defend.data.splits import sample

pytestmark = pytest.mark.usefixtures("brief")


@pytest.mark.parametrize("period", [2, 3, 5, 10, 1000])
def test_the_sample_is_fair_whatever_pattern_the_order_has(period):
    rows = sample(2000, 1000)
    assert abs((rows % period < period / 2).float().mean() - (period + 1) // 2 / period) < 0.04
    assert rows.equal(rows.unique())
    assert set(sample(2000, 100).tolist()) < set(rows.tolist())
    assert not rows.equal(sample(2000, 1000, seed=1))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 8, "sampler": SubsetRandomSampler(range(5, 40, 2))},
        lambda: {"batch_sampler": BatchSampler(SubsetRandomSampler(range(9, 30)), 4, False)},
        lambda: {
            "batch_size": 8,
            "shuffle": True,
            "collate_fn": lambda b: torch.utils.data.default_collate(b),
        },
    ],
)
def test_indices_name_the_audited_images_of_the_data_set(options, cnn, digits):
    report = defend.evaluate(cnn, DataLoader(TensorDataset(*digits), **options()), 0.3, n=6)
    assert (report.adversarial - digits[0][report.indices]).abs().max() <= 0.3001


def test_a_row_of_figures_is_on_the_same_images():
    model, x = linear(5, 2), torch.rand(40, 5).double()
    y, audited = 1 - predict(model, x), sample(40, 4)
    y[audited] = 1 - y[audited]  # so the model is right only where it is audited
    report = defend.evaluate(model, (x, y), 1e-9, n=4)
    assert [share.value for share in report.audited.values()] == [1, 1, 1, 1]
    assert (report.clean_accuracy, report.audited_fgsm.accuracy[0]) == (0.1, 1)
    audited, everything = str(report).split("All 40 images")
    assert audited.count("100.00%") == 4
    assert everything.count("10.00%") == 2
    assert str(report).isascii()


def test_the_tables_show_the_audited_images(finished):
    folder, text = finished
    for run in results(folder)["runs"]:
        shares = [run["audited"][name] for name in ("certified", "robust", "fgsm", "clean")]
        assert [s["value"] for s in shares] == sorted(s["value"] for s in shares)
    assert "n = 2000" not in text + (folder / "report.html").read_text(encoding="utf-8")
    assert "on all 2000 test images" in text


@pytest.mark.parametrize(
    ("lost", "n", "found"), [(3, 10, False), (21, 100, False), (8, 10, True), (250, 1000, True)]
)
def test_masking_needs_evidence_beyond_sampling_noise(lost, n, found):
    robust = [0] * lost + [1] * (n - lost)
    ledger = Ledger([*range(n)], [None] * n, [None] * n, [1] * n, [1] * n, robust, None)
    assert bool(list(from_ledger(ledger))) == found


def test_default_budgets_follow_the_bounds(cnn, digits):
    (x, y), bounds = digits, (0, 255)
    model = nn.Sequential(defend.Normalize(0, 255), cnn)
    report = defend.evaluate(model, (255 * x, y), bounds=bounds, n=5)
    assert (report.eps, report.robust_accuracy) == (76.5, 0)
    assert report.fgsm.epsilons == [0, 20, 40, 60, 76.5, 80, 100, 120]
    assert (defend.fgsm(model, 255 * x, y, bounds=bounds) - 255 * x).abs().max() == 63.75
    assert defend.PGD(bounds=bounds).eps == 76.5
    for call in (
        lambda: defend.evaluate(nn.Linear(3, 2), (torch.rand(4, 3), 1), bounds=None),
        lambda: defend.pgd(cnn, x, y, bounds=(0, None)),
        lambda: defend.Goodfellow(bounds=None),
        lambda: invoke("train", "natural", "data.bounds=none"),
    ):
        with pytest.raises(defend.DefendError, match="no default fits. Set eps"):
            call()


def test_the_sweep_follows_the_budget(cnn, digits):
    sizes = defend.evaluate(cnn, digits, 2 / 255, n=1).fgsm.epsilons
    assert sizes == [0, 0.002, 0.004, 0.006, 2 / 255, 0.008, 0.01, 0.012]


def test_a_wrapped_model_keeps_its_budget_in_its_own_units(digits):
    (x, y), model = digits, defend.load("masked")
    for wrapped in (Wrapped(model), lambda x: model(x)):
        assert defend.evaluate(wrapped, digits, n=1).eps == 0.25
    wide = nn.Sequential(defend.Normalize(0, 255), model)
    assert defend.evaluate(wide, (255 * x, y), bounds=(0, 255), n=1).eps == 63.75
    other = defend.load("fast")
    with pytest.raises(defend.DefendError, match="different budgets"):
        defend.evaluate(lambda x: model(x) + other(x), digits)


def test_a_loaded_model_keeps_its_bounds(tmp_path):
    tiny = "mnist-sample"
    own = [
        f"data={tiny}",
        "data.bounds=[-1,1]",
        "model=logistic",
        "data.classes=[3,7]",
        "evaluate.n=4",
    ]
    invoke("train", "natural", *own, "--out", tmp_path)
    model, (run,) = defend.load(tmp_path), results(tmp_path)["runs"]
    with pytest.raises(defend.DefendError, match=r"bounds \(-1.0, 1.0\).*model=model"):
        defend.evaluate(model, defend.load_data(tiny, "test"))
    x, y = defend.load_data(tiny, "test", model=model)
    report = defend.evaluate(model, (x, y), n=4)
    assert (report.eps, report.bounds, run["eps"]) == (0.6, (-1, 1), 0.6)
    assert report.fgsm.accuracy == run["fgsm"]["accuracy"]
    assert defend.fgsm(model, x, y).min() == -1


def test_fit_keeps_a_loaders_batch_size(cnn, digits):
    sizes = []
    cnn.register_forward_pre_hook(lambda m, x: sizes.append(len(x[0])) if m.training else None)
    for given, expected in ((None, 16), (20, 20)):
        loader = DataLoader(TensorDataset(*digits), 16)
        defend.fit(cnn, loader, defend.Plain(), epochs=1, batch_size=given, progress=False)
        assert max(sizes) == expected


@pytest.mark.parametrize(
    ("prepare", "moves"),
    [
        (lambda model: model[1].eval(), False),
        (lambda model: model.eval()[1].requires_grad_(False), False),
        (lambda model: model.eval(), True),
    ],
    ids=["one layer in eval mode", "frozen in a loaded model", "a loaded model"],
)
def test_a_frozen_batch_norm_keeps_its_statistics(prepare, moves, noisy_net, digits):
    prepare(noisy_net)
    before = copy.deepcopy(noisy_net)
    defend.fit(noisy_net, digits, defend.PGD(0.1, 1), epochs=1, progress=False)
    assert noisy_net[1].running_var.equal(before[1].running_var) != moves
    assert noisy_net[4].num_batches_tracked == 1
