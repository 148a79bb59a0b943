"""Faults that users report in other tools, tried on every attack."""

import copy
import math

import numpy as np
import pytest
import torch
from models import Functional, Wrapped, linear, predict
from PIL import Image
from torch import nn

import defend

pytestmark = [pytest.mark.portable, pytest.mark.usefixtures("brief")]
ATTACKS = {
    "fgsm": lambda model, x, y: defend.fgsm(model, x, y, 0.4),
    "fgsm-l2": lambda model, x, y: defend.fgsm(model, x, y, 9, norm=2),
    "pgd": lambda model, x, y: defend.pgd(model, x, y, 0.4, steps=10),
    "deepfool": lambda model, x, y: defend.deepfool(model, x, y).adversarial,
    "deepfool-linf": lambda model, x, y: defend.deepfool(model, x, y, norm=math.inf).adversarial,
    "evaluate": lambda model, x, y: defend.evaluate(model, (x, y), 0.6).adversarial,
}


@pytest.fixture(params=ATTACKS)
def attack(request):
    return ATTACKS[request.param]


@pytest.fixture
def few(digits):
    return digits[0][:10], digits[1][:10]


@pytest.mark.parametrize(
    "after",
    [
        lambda z: 100 * z,
        lambda z: 1e-30 * z,
        lambda z: (100 * z).log_softmax(1),
        lambda z: (100 * z).softmax(1),
    ],
    ids=["confident", "gradient norm underflows", "log-probabilities", "probabilities"],
)
def test_the_scale_of_the_outputs_does_not_weaken_an_attack(attack, cnn, few, after):
    x, y = few
    model = Wrapped(cnn, after=after)
    found = attack(model, x, y)
    assert found.isfinite().all()
    assert (
        (predict(model, found) == y).sum() <= (predict(cnn, attack(cnn, x, y)) == y).sum() + 1 <= 5
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, y: ((x - 0.13) / 0.31, y), "defend.Normalize"),
        (lambda x, y: (x / x, y), "NaN"),
        (lambda x, y: (x[:0], y[:0]), "empty"),
        (lambda x, y: (x[..., :20], y), "shape"),
        (lambda x, y: (x, y + 10), "classes are 0 to 9"),
        (lambda x, y: (x, y[1:]), "for each of 10"),
        (lambda x, y: (x.byte(), y), "255"),
    ],
)
def test_bad_inputs_are_refused(attack, cnn, few, spoil, cause):
    with pytest.raises(defend.DefendError, match=cause):
        attack(cnn, *spoil(*few))


def test_zero_eps_returns_the_input(cnn, few):
    x, y = few
    report = defend.evaluate(cnn, few, 0)
    assert report.robust_accuracy == report.clean_accuracy
    for found in (
        defend.fgsm(cnn, x, y, 0),
        defend.pgd(cnn, x, y, 0),
        defend.iterated_fgsm(cnn, x, 1, 0),
        report.adversarial,
    ):
        assert found.equal(x)


@pytest.mark.parametrize("name", ["fgsm", "deepfool", "deepfool-linf"])
def test_batch_size_and_order_do_not_matter(cnn, few, name):
    model, y, attack = cnn.double(), few[1], ATTACKS[name]
    x = 0.99 * few[0].double() + 0.01 * torch.rand(10, 1, 28, 28)
    together = attack(model, x, y)
    torch.testing.assert_close(attack(model, x.flip(0), y.flip(0)).flip(0), together)
    torch.testing.assert_close(attack(model, x[3:4], y[3:4]), together[3:4])


def test_a_model_that_flattens_with_view(cnn, few):
    assert defend.fgsm_sweep(Functional(cnn), few) == defend.fgsm_sweep(cnn, few)
    ours, plain = (defend.deepfool(model, *few).distance for model in (Functional(cnn), cnn))
    torch.testing.assert_close(ours, plain, rtol=0.03, atol=0)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_autograd_mode_does_not_matter(attack, cnn, few, context):
    with context():
        found = attack(cnn, *(tensor.clone() for tensor in few))
    assert found.equal(attack(cnn, *few))


def snapshot(model):
    weights = [
        (w.requires_grad, w.stride(), w.grad is None or w.grad.tolist()) for w in model.parameters()
    ]
    state = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    return [m.training for m in model.modules()], weights, state, torch.get_rng_state().tolist()


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(attack, noisy_net, few, fails):
    noisy_net(few[0]).sum().backward()
    noisy_net[4].eval()
    noisy_net[0].bias.requires_grad_(False)

    def before(x):
        if fails and len(x) == 10:
            raise KeyboardInterrupt
        return x

    model = Wrapped(noisy_net, before)
    was = snapshot(model)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            attack(model, *few)
    else:
        assert attack(model, *few).equal(attack(copy.deepcopy(model).eval(), *few))
    assert snapshot(model) == was


def test_a_model_that_works_in_place_does_not_change_the_input(attack, cnn, few):
    x, y = few[0].clone(), few[1]
    attack(Wrapped(cnn, before=lambda x: x.mul_(0.9)), x, y)
    assert x.equal(few[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(attack, cnn, few, dtype):
    x, y = few[0].to(dtype), few[1]
    found = attack(cnn.to(dtype), x, y)
    assert found.dtype == torch.promote_types(dtype, torch.float32)
    assert (predict(cnn, found.to(dtype)) == y).sum() <= 4
    assert next(cnn.parameters()).dtype == dtype


@pytest.mark.parametrize("classes", [1, 2, 1000])
def test_any_number_of_classes_with_the_last_one_true(attack, classes):
    model, x = linear(300, classes, torch.float32), torch.rand(6, 300)
    z = model(x)
    model.bias[-1] += 1 + (-z if classes == 1 else z - z[:, -1:]).max()
    y = torch.full((6,), max(classes - 1, 1))
    assert predict(model, x).equal(y)
    assert (predict(model, attack(model, x, y)) != y).all()


def test_one_logit_without_a_class_dimension(attack):
    model, x = nn.Sequential(linear(300, 1, torch.float32), nn.Flatten(0)), torch.rand(6, 300)
    assert (predict(model, attack(model, x, predict(model, x))) != predict(model, x)).all()


@pytest.mark.parametrize("eps", [None, 0.1])
def test_what_is_said_of_an_8_bit_image_holds_when_it_is_read_back(cnn, digits, tmp_path, eps):
    x, y = digits
    found = defend.deepfool(cnn, x, y).adversarial if eps is None else defend.pgd(cnn, x, y, eps)
    saved = defend.to_8bit(cnn, x, found, y, eps)
    Image.fromarray(saved.pixels.view(-1, 28).cpu().numpy()).save(tmp_path / "strip.png")
    back = torch.tensor(np.array(Image.open(tmp_path / "strip.png"))).view(x.shape) / 255
    assert saved.fooled.equal(predict(cnn, back) != y)
    assert (back - x).abs().max() <= (eps or 1)
    assert saved.fooled.sum() >= (predict(cnn, found) != y).sum() - (2 if eps else 0)


def test_a_model_that_squeezes_a_batch_of_one(attack, cnn, few):
    x, y = few[0][:1], few[1][:1]
    assert attack(Wrapped(cnn, after=torch.squeeze), x, y).equal(attack(Wrapped(cnn), x, y))
