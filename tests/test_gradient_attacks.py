import math

import pytest
import torch
import torch.nn.functional as F
from models import linear, predict

import defend

pytestmark = pytest.mark.portable


@pytest.mark.parametrize("norm", [math.inf, 2])
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("classes", [2, 5])
def test_fgsm_equals_its_closed_form_on_a_linear_model(norm, targeted, classes):
    model, x, y = linear(6, classes), torch.rand(20, 6).double(), torch.randint(classes, (20,))
    gradient = (model(x).softmax(1) - F.one_hot(y, classes)) @ model.weight
    step = 0.1 * (gradient.sign() if norm == math.inf else F.normalize(gradient))
    if targeted:
        found, expected = defend.fgsm(model, x, eps=0.1, norm=norm, target=y), x - step
    else:
        found, expected = defend.fgsm(model, x, y, 0.1, norm=norm), x + step
    # In L2, what a bound takes from one feature goes to the others.
    rows = (expected == expected.clamp(0, 1)).all(1) | (norm == math.inf)
    torch.testing.assert_close(found[rows], expected.clamp(0, 1)[rows])
    assert rows.sum() > 5


def test_fgsm_shifts_one_logit_by_eps_times_the_l1_norm():
    model, x = linear(50, 1), torch.rand(9, 50).double()
    shift = model(defend.fgsm(model, x, eps=0.1, bounds=None)) - model(x)
    torch.testing.assert_close(shift, -model(x).sign() * 0.1 * model.weight.abs().sum())


def test_the_sweep_is_fgsm_with_clean_mistakes_counted_wrong(cnn, digits):
    x, y = digits[0], digits[1].clone()
    y[:5] = (y[:5] + 1) % 10
    epsilons = [0, 0.2, 0.05]
    curve = defend.fgsm_sweep(cnn, (x, y), epsilons)
    verdicts = [
        (predict(cnn, defend.fgsm(cnn, x, y, e)) == y) & (predict(cnn, x) == y) for e in epsilons
    ]
    assert curve.epsilons == epsilons
    assert curve.accuracy == [int(right.sum()) / 40 for right in verdicts]


@pytest.mark.parametrize("norm", [math.inf, 2])
def test_pgd_finds_the_worst_case_of_a_linear_model(norm):
    model, x = linear(8, 1), torch.randn(60, 8).double()
    found = defend.pgd(model, x, eps=0.3, norm=norm, bounds=None)
    reach = 0.3 * model.weight.norm(1 if norm == math.inf else 2)
    assert (found - x).norm(norm, 1).max() <= 0.3 + 1e-9
    assert (predict(model, found) != predict(model, x)).equal(model(x)[:, 0].abs() < reach)


def test_pgd_repeats_under_one_seed_and_beats_fgsm(cnn, digits):
    x, y = digits
    first, again, other = (defend.pgd(cnn, x, y, 0.12, seed=seed) for seed in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)
    assert (predict(cnn, first) == y).sum() < (
        predict(cnn, defend.fgsm(cnn, x, y, 0.12)) == y
    ).sum()


def test_pgd_can_start_from_the_image_itself(cnn, digits):
    x, y = digits
    point = x
    for _ in range(3):
        point = defend.fgsm(cnn, point, y, 0.004)
    found = defend.pgd(cnn, x, y, 0.3, steps=3, step_size=0.004, random_start=False)
    standing = predict(cnn, point) == y
    assert standing.sum() > len(x) / 2
    torch.testing.assert_close(found[standing], point[standing])
    with pytest.raises(defend.DefendError, match="random start"):
        defend.pgd(cnn, x, y, restarts=2, random_start=False)


def test_the_iterated_attack_stops_each_image_at_its_target(cnn, digits):
    x, y = digits
    found = defend.iterated_fgsm(cnn, x, 3, step_size=0.01)
    distance = (found - x).abs().flatten(1).amax(1)
    assert (predict(cnn, found) == 3).all()
    assert (distance[predict(cnn, x) == 3] == 0).all()
    assert len(distance[y != 3].round(decimals=3).unique()) > 3
    assert (
        defend.iterated_fgsm(cnn, x, 3, 0.05, step_size=0.01, steps=9) - x
    ).abs().max() < 0.05001
