"""Models as people write them: other outputs, other wrappers, chance, and no gradient."""

import copy

import numpy as np
import pytest
import torch
from models import Wrapped, linear, predict
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import defend
from defend.backends.precision import full_precision
from defend.models.architectures import maxout, tutorial

pytestmark = pytest.mark.usefixtures("brief")


class Output:
    def __init__(self, logits):
        self.logits = logits


def exported(cnn, x, **keywords):
    return torch.export.export(cnn, (x[:7],), **keywords)


FORMS = {
    "tuple": lambda cnn, x: Wrapped(cnn, after=lambda z: (z, z.sum())),
    "dict": lambda cnn, x: Wrapped(cnn, after=lambda z: {"features": z[:, :3], "logits": z}),
    "object": lambda cnn, x: Wrapped(cnn, after=Output),
    "extra axes": lambda cnn, x: Wrapped(cnn, after=lambda z: z[:, None, :, None]),
    "softmax": lambda cnn, x: Wrapped(cnn, after=lambda z: z.softmax(1)),
    "masked class": lambda cnn, x: Wrapped(
        cnn, after=lambda z: nn.functional.pad(z, (0, 1), value=-torch.inf)
    ),
    "function": lambda cnn, x: lambda batch: cnn(batch),
    "in place": lambda cnn, x: Wrapped(cnn, before=lambda x: x.mul_(2).div_(2)),
    "no batch of one": lambda cnn, x: Wrapped(cnn, after=lambda z: z.squeeze().log_softmax(1)),
    "exported": lambda cnn, x: exported(
        cnn, x, dynamic_shapes=({0: torch.export.Dim.AUTO},)
    ).module(),
    "exported for one size": exported,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_model_gives_the_same_audit(form, cnn, digits):
    data = digits[0][:9], digits[1][:9]
    found, expected = (defend.evaluate(m, data, 0.3) for m in (FORMS[form](cnn, digits[0]), cnn))
    assert (found.fgsm, found.robust, found.gradient) == (expected.fgsm, expected.robust, "own")
    assert found.deepfool["l2"].median == pytest.approx(expected.deepfool["l2"].median, rel=0.03)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_model_trains_alike(form, cnn, digits):
    twin = copy.deepcopy(cnn)
    job = {"epochs": 2, "optimizer": "sgd", "seed": 0, "progress": False}
    for objective in (defend.Goodfellow(0.1), defend.TRADES(0.1, 1)):
        found, expected = (
            defend.fit(model, digits, objective, **job).epochs[-1].loss
            for model in (FORMS[form](cnn, digits[0]), twin)
        )
        assert found == pytest.approx(expected, rel=0.05)


def test_a_function_is_attacked_in_eval_mode_and_left_as_it_was(noisy_net, digits):
    found = defend.fgsm(lambda x: noisy_net(x), *digits)
    assert noisy_net.training
    assert noisy_net[1].num_batches_tracked == 0
    assert found.equal(defend.fgsm(noisy_net, *digits))


def test_class_numbers_are_not_taken_for_a_logit(cnn, digits):
    with pytest.raises(defend.DefendError, match="class scores, not torch.int64"):
        defend.fgsm(Wrapped(cnn, after=lambda z: z.argmax(1)), *digits)


def test_a_pruned_half_precision_model(cnn, digits):
    prune.l1_unstructured(cnn.half()[0], "weight", 0.1)
    assert defend.fgsm_sweep(cnn, digits, [0.3]).accuracy[0] < 0.2


@pytest.mark.parametrize(
    "after",
    [
        torch.sigmoid,
        lambda z: z.sigmoid().clamp(1e-7, 1 - 1e-7),
        lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
    ],
)
def test_one_probability_is_told_by_its_values(after):
    model, x = linear(20, 1), torch.rand(60, 20).double()
    model.bias[:] = -model(x).median()
    y = predict(model, x + 1e-3)
    found, expected = (
        defend.evaluate(m, (x, y), 0.03) for m in (Wrapped(model, after=after), model)
    )
    assert (found.clean, found.robust) == (expected.clean, expected.robust)
    assert found.certified == expected.certified


def test_one_small_logit_is_not_taken_for_a_probability():
    model, x = linear(3, 1), torch.rand(9, 3).double()
    model.weight[:], model.bias[:] = 0.01, 0.1
    for form in (model, Wrapped(model, after=lambda z: z / 2)):
        assert defend.fgsm_sweep(form, (x, 1), [0]).accuracy == [1]


@pytest.mark.parametrize(
    "given",
    [
        lambda x, y: (x.numpy(), y.numpy()),
        lambda x, y: (x.numpy()[::-1][::-1], y.tolist()),
        lambda x, y: (x, torch.eye(10)[y]),
        lambda x, y: (x, y[:, None].float()),
        lambda x, y: DataLoader(list(zip(x, y, map(str, y), strict=True)), 8),
        lambda x, y: DataLoader(
            [{"Image": a, "label": int(b)} for a, b in zip(x.numpy(), y, strict=True)], 8
        ),
    ],
)
def test_data_in_every_form(given, cnn, digits):
    assert defend.fgsm_sweep(cnn, given(*digits)) == defend.fgsm_sweep(cnn, digits)


def test_soft_labels_are_trained_on_as_they_are(digits):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), digits[0]
    soft = 0.8 * torch.eye(10)[digits[1]] + 0.02
    expected = nn.functional.cross_entropy(model(x), soft).item()
    for objective in (defend.Goodfellow(0.0), defend.PGD(0.0), defend.Plain()):
        history = defend.fit(model, (x, soft), objective, epochs=1, learning_rate=0, progress=False)
        assert history.epochs[0].loss == pytest.approx(expected, rel=0.01)


def without_gradient(model):
    def forward(x):
        with torch.no_grad():
            return model(x)

    return forward


class Blind(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x + 0), staticmethod(lambda _, grad: 0 * grad)


CUT = {
    "a function of its own": lambda cnn: Wrapped(cnn, Blind.apply),
    "rounds": lambda cnn: Wrapped(cnn, lambda x: (255 * x).round() / 255),
    "casts to bytes": lambda cnn: Wrapped(cnn, lambda x: (255 * x + 0.5).byte().float() / 255),
    "detaches": lambda cnn: Wrapped(cnn, torch.Tensor.detach),
    "detaches inside": lambda cnn: nn.Sequential(cnn[:4], Wrapped(cnn[4:], torch.Tensor.detach)),
    "leaves torch": lambda cnn: Wrapped(cnn, lambda x: torch.from_numpy(np.clip(x.numpy(), 0, 1))),
    "no_grad": without_gradient,
    "hides most of it": lambda cnn: Wrapped(cnn, lambda x: x.detach() + 1e-6 * x.flip(2)),
}


@pytest.mark.parametrize("cut", CUT)
def test_a_cut_gradient_is_passed_straight_through(cut, cnn, digits):
    data, eps = (digits[0][:16], digits[1][:16]), 25 / 255
    found, expected = (defend.evaluate(m, data, eps) for m in (CUT[cut](cnn), cnn))
    assert found.gradient != "own"
    assert "stand_in_gradient" in [finding.kind for finding in found.findings]
    assert found.robust == expected.robust
    assert found.fgsm.at(eps).value <= expected.fgsm.at(eps).value + 1 / 16
    assert found.deepfool["linf"].median < 1.1 * expected.deepfool["linf"].median


@pytest.mark.parametrize(
    "front", [lambda x: (x > 0.5).float(), lambda x: (1000 * (x - 0.5)).sigmoid()]
)
def test_a_threshold_is_attacked_as_well_as_from_behind(front, cnn, digits):
    model = Wrapped(cnn, front)
    found = defend.pgd(model, *digits, 0.6)
    assert (predict(model, found) == digits[1]).sum() == 0


def test_a_blur_outside_torch_gets_the_blurs_own_gradient(cnn, digits):
    def blur(x):
        return nn.functional.avg_pool2d(x, 3, 1, 1)

    hidden = Wrapped(cnn, lambda x: torch.from_numpy(blur(x.detach()).numpy()))
    x, y = 0.9 * digits[0] + 0.1 * torch.rand_like(digits[0]), digits[1]
    found, expected = (defend.fgsm(model, x, y) for model in (hidden, Wrapped(cnn, blur)))
    assert (found == expected).float().mean() > 0.95


def test_a_model_outside_torch_gets_a_fitted_gradient_or_the_users():
    model, x = linear(20, 3, torch.float32), torch.rand(100, 20)
    y, (weight, bias) = predict(model, x), (w.numpy() for w in model.parameters())
    exact = defend.fgsm_sweep(model, (x, y), [0.05]).accuracy[0]

    def outside(x):
        return x.numpy() @ weight.T + bias

    for source, surrogate in (("fitted", None), ("surrogate", model)):
        report = defend.evaluate(outside, (x, y), 0.05, n=3, surrogate=surrogate)
        assert report.gradient == source
        assert report.fgsm.at(0.05).value == pytest.approx(exact, abs=0.03)
        assert "NumPy" in report.uncertified or "numpy" in report.uncertified


@pytest.mark.parametrize("objective", [defend.Goodfellow(0.2, 0.3), defend.PGD(0.2, 2)], ids=repr)
def test_training_attacks_through_rounding(objective, cnn, digits):
    job = {"epochs": 1, "learning_rate": 0, "ramp": 0, "seed": 0, "progress": False}
    found, expected = (
        defend.fit(m, digits, objective, **job).epochs[0].loss for m in (CUT["rounds"](cnn), cnn)
    )
    assert found == pytest.approx(expected, rel=0.05)
    with pytest.raises(defend.DefendError, match="no gradient for its input"):
        objective(CUT["detaches"](cnn), *digits)


def test_a_randomised_linear_model_gets_its_expected_accuracy():
    model, x = linear(10, 1), 0.2 + 0.6 * torch.rand(300, 10).double()
    model.bias[:] = -model(x).median()
    y, state = predict(model, x), torch.get_rng_state()
    noisy = Wrapped(model, lambda x: x + 0.1 * torch.randn_like(x))
    report = defend.evaluate(noisy, (x, y), 0.03)
    assert state.equal(torch.get_rng_state())

    def expected(eps):
        lead = model(x).abs() - eps * model.weight.abs().sum()
        return float(torch.special.ndtr(lead / (0.1 * model.weight.norm())).mean())

    assert report.clean_accuracy == pytest.approx(expected(0), abs=0.015)
    assert report.robust_accuracy == pytest.approx(expected(0.03), abs=0.01)
    assert [finding.kind for finding in report.findings] == ["randomised"]
    assert report.worst_case.accuracy == sorted(report.worst_case.accuracy, reverse=True)
    assert report.certified is None


def test_gradients_are_averaged_over_draws():
    """One draw's gradient has the wrong sign in a third of the features."""
    model, x = linear(200, 1), 0.5 + torch.zeros(20, 200).double()
    noisy = Wrapped(
        model,
        lambda x: 0.5 + (x - 0.5) * (1 + 2 * torch.randn_like(x)) + 0.01 * torch.randn_like(x),
    )
    step = (defend.fgsm(noisy, x, 0, 0.1) - x).sign()
    assert (step == model.weight.sign()).double().mean() > 0.85


class Checkpointed(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.inner, self.reentrant = nn.Sequential(nn.Linear(784, 10), nn.Dropout()), reentrant

    def forward(self, x):
        return checkpoint(self.inner, x.flatten(1), use_reentrant=self.reentrant)


def test_dropout_under_checkpointing_gets_its_true_gradient(digits):
    model, masks = Checkpointed(), []
    model.inner[1].register_forward_hook(
        lambda m, _, out: masks.append(out == 0) if m.training and len(out) == 40 else None
    )
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        defend.fit(model, digits, defend.Plain(), epochs=1, progress=False)
    assert masks[0].equal(masks[1])
    with pytest.raises(defend.DefendError, match="use_reentrant=False"):
        defend.fgsm(Checkpointed(reentrant=True), *digits)


def test_a_recurrent_model():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 3, batch_first=True)

        def forward(self, x):
            return self.lstm(x)[0][:, -1]

    report = defend.evaluate(Net(), (torch.rand(9, 12, 6), 0), n=3)
    assert report.uncertified == "lstm has no interval rule"


@pytest.mark.parametrize("flags", ["older", "newer"])
def test_verdicts_have_full_precision_and_the_callers_flags_come_back(flags):
    onednn = torch.backends.mkldnn.matmul
    with full_precision():  # which puts this process's flags back afterwards
        if flags == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            onednn.fp32_precision = "bf16"
        seen = set()
        model = Wrapped(
            linear(3, 2),
            lambda x: seen.add((onednn.fp32_precision, torch.backends.cudnn.allow_tf32)) or x,
        )
        defend.fgsm(model, torch.rand(4, 3))
        assert seen == {("ieee", False)}
        assert onednn.fp32_precision == "bf16"


def test_trades_crafts_with_running_statistics(noisy_net, digits):
    modes = []
    noisy_net[1].register_forward_hook(lambda module, *_: modes.append(module.training))
    defend.TRADES(steps=2)(noisy_net, *digits)
    assert modes == [False] * 3 + [True] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: defend.load("fast"),
        lambda: maxout((1, 28, 28), 10),
        lambda: tutorial((1, 28, 28), 10, newer=True),
    ],
)
def test_our_layers_export(make, digits):
    model, x = make().eval(), digits[0]
    program = exported(model, x, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.testing.assert_close(program.module()(x), model(x))
