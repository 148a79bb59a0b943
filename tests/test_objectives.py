"""Each objective's gradient equals that of its formula, written naively."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import defend
from defend.backends.tuning import Tuned
from defend.models.architectures import lenet, strided

pytestmark = pytest.mark.portable


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [weight.grad.clone() for weight in model.parameters()]


def assert_same(model, loss, expected):
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model, loss), gradients(model, expected))


def sign_of_gradient(model, x, y=None):
    x = x.clone().requires_grad_()
    logits = model(x)
    loss = F.cross_entropy(logits, logits.argmax(1) if y is None else y)
    return torch.autograd.grad(loss, x)[0].sign()


@pytest.fixture
def batch(digits):
    # Dithered, because equal pixels tie in max-pooling, where either gradient is right.
    return 0.95 * digits[0][:12].double() + 0.05 * torch.rand(12, 1, 28, 28), digits[1][:12]


@pytest.fixture
def net():
    return strided((1, 28, 28), 10, channels=(4,), hidden=(8,)).double()


@pytest.mark.parametrize(
    ("alpha", "clip", "labels", "dropout", "batch_norm"),
    list(
        itertools.product([0, 0.3, 1], [True, False], ["true", "predicted"], *[[True, False]] * 2)
    ),
)
def test_goodfellow_on_the_tuned_path(batch, alpha, clip, labels, dropout, batch_norm):
    x, y = batch
    model = lenet((1, 28, 28), 10, channels=(3, 4), hidden=(8,))
    model = (model.insert(1, nn.BatchNorm2d(3)) if batch_norm else model).double()
    perturbed = x + 0.2 * sign_of_gradient(model, x, y if labels == "true" else None)
    perturbed = perturbed.clamp(0, 1) if clip else perturbed
    naive = alpha * F.cross_entropy(model(x), y) + (1 - alpha) * F.cross_entropy(
        model(perturbed), y
    )
    objective = defend.Goodfellow(0.2, alpha, clip, labels, dropout)
    assert_same(model, objective(Tuned(model), x, y), naive)


@pytest.mark.parametrize("dropout", [True, False])
def test_goodfellow_with_dropout(batch, net, dropout):
    x, y = batch
    net.insert(3, nn.Dropout(0.5))
    torch.manual_seed(1)  # with dropout on, the attack sees the clean term's mask
    direction = sign_of_gradient(net.train(dropout), x, y)
    net.train()
    torch.manual_seed(1)
    naive = F.cross_entropy(net(x), y) + F.cross_entropy(net((x + direction / 4).clamp(0, 1)), y)
    torch.manual_seed(1)
    assert_same(net, defend.Goodfellow(dropout=dropout)(net, x, y), naive / 2)


def test_the_shared_pass_scales_with_the_loss_and_leaves_grad_alone(batch, net):
    loss = defend.Goodfellow()(net, *batch)
    assert all(weight.grad is None for weight in net.parameters())
    scaled = gradients(net, 8 * defend.Goodfellow()(net, *batch))
    torch.testing.assert_close(scaled, [8 * g for g in gradients(net, loss)])


def test_a_step_is_two_passes(batch, net):
    calls = []
    net.register_forward_hook(lambda *_: calls.append(1))
    defend.Goodfellow()(net, *batch).backward()
    assert len(calls) == 2


def test_the_attack_survives_a_saturated_loss(cnn, digits):
    x, y = digits
    seen = []
    cnn[-1].weight.data *= 100
    cnn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    defend.Goodfellow()(cnn, x, y)
    assert (seen[1] - x).abs().flatten(1).amax(1).tolist() == pytest.approx([0.25] * len(x))


def test_crafting_does_not_move_batch_norm_statistics(noisy_net, digits):
    defend.PGD(steps=3)(noisy_net, *digits)
    assert noisy_net[1].num_batches_tracked == 1
    assert noisy_net[1].track_running_stats


@pytest.mark.parametrize("kind", ["uniform", "sign"])
def test_noise(batch, net, kind):
    x, y = batch
    torch.manual_seed(1)
    noise = 2 * torch.rand_like(x) - 1
    naive = F.cross_entropy(
        net((x + 0.25 * (noise.sign() if kind == "sign" else noise)).clamp(0, 1)), y
    )
    torch.manual_seed(1)
    assert_same(net, defend.Noise(kind=kind)(net, x, y), naive)


@pytest.mark.parametrize(
    ("objective", "noise", "sizes", "reach"),
    [
        (defend.RandomFGSM(0.3), 0.3, [0.375], 0.3),
        (defend.RandomFGSM(0.3, step=1, noise=2, project=False), 0.6, [0.3], 1),
        (defend.PGD(0.3, steps=3, step_size=0.1), 0.3, [0.1] * 3, 0.3),
    ],
)
def test_attacks_from_a_random_start(batch, net, objective, noise, sizes, reach):
    x, y = batch
    torch.manual_seed(1)
    point = x + noise * (2 * torch.rand_like(x) - 1)
    if isinstance(objective, defend.PGD):  # Madry et al. clip the start; Wong et al. do not
        point = point.clamp(0, 1)
    for size in sizes:
        point = (
            (point + size * sign_of_gradient(net, point, y)).clamp(x - reach, x + reach).clamp(0, 1)
        )
    torch.manual_seed(1)
    assert_same(net, objective(net, x, y), F.cross_entropy(net(point), y))


def test_trades(batch, net):
    x, y = batch

    def divergence(point):
        p = net(x).softmax(1)
        return (p * (p.log() - net(point).log_softmax(1))).sum(1).mean()

    torch.manual_seed(1)
    point = (x + 0.001 * torch.randn_like(x)).clamp(0, 1)
    for _ in range(2):
        point = point.requires_grad_()
        point = point.detach() + 0.2 * torch.autograd.grad(divergence(point), point)[0].sign()
        point = point.clamp(x - 0.3, x + 0.3).clamp(0, 1)
    torch.manual_seed(1)
    loss = defend.TRADES(0.3, steps=2, step_size=0.2, beta=6)(net, x, y)
    assert_same(net, loss, F.cross_entropy(net(x), y) + 6 * divergence(point))


def test_interval_loss_is_exact_for_a_linear_model(batch):
    x, y = batch[0].flatten(1), batch[1]
    model = nn.Linear(784, 10).double()
    logits = model(x) + 0.1 * (model.weight - model.weight[y, None]).abs().sum(2)
    assert_same(model, defend.IBP(0.1, bounds=None)(model, x, y), F.cross_entropy(logits, y))


def test_the_ramp_scales_eps(batch, net):
    assert_same(
        net, defend.Goodfellow(0.2)(net, *batch, ramp=0.5), defend.Goodfellow(0.1)(net, *batch)
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: defend.Goodfellow(eps=8), "8/255"),
        (lambda: defend.Goodfellow(eps=float("nan")), "finite"),
        (lambda: defend.Goodfellow(alpha=2), "alpha"),
        (lambda: defend.Goodfellow(labels="guessed"), "labels"),
        (lambda: defend.PGD(steps=0), "steps"),
    ],
)
def test_bad_settings_are_refused(make, cause):
    with pytest.raises(defend.DefendError, match=cause):
        make()


def test_a_short_l1_attack_spends_its_budget_on_the_steepest_pixels_that_have_room():
    model, x = nn.Linear(40, 2, bias=False), torch.zeros(1, 40)
    model.load_state_dict({"weight": torch.stack([torch.zeros(40), torch.arange(40.0)])})
    x[0, 38:] = 0.75
    found = defend.maximise(model, x, lambda z: z[:, 1], defend.L1(2.5), steps=3, start=x)
    assert model(found - x)[0, 1] > 0.98 * (0.25 * (39 + 38) + 37 + 36)


@pytest.mark.parametrize("layer", [defend.Threshold, defend.Contrast])
def test_a_training_attack_looks_behind_a_threshold(layer):
    """Its slope is far higher on the grey pixel, but the black one moves the output further."""
    model = nn.Sequential(layer(), nn.Linear(2, 2, bias=False))
    model[1].load_state_dict({"weight": torch.tensor([[0.0, 0.0], [1.0, 3.0]])})
    x = torch.tensor([[0.5, 0.0]])
    found = defend.maximise(model, x, lambda z: z[:, 1], defend.L1(0.8), steps=1, start=x)
    torch.testing.assert_close(found, torch.tensor([[0.5, 0.8]]))
    (own,) = torch.autograd.grad(model(x.requires_grad_())[0, 1], x)
    assert own[0, 0] > 100 * own[0, 1] > 0
