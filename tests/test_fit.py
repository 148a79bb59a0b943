import copy

import pytest
import torch
from models import Functional, predict
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

import defend
from defend.backends import backend
from defend.data.examples import examples
from defend.models.architectures import mlp, strided
from defend.training import watchdog
from defend.training.augmentation import shifted


def fit(model, data, objective=None, **settings):
    return defend.fit(model, data, objective, **{"epochs": 1, "progress": False} | settings)


def same_weights(a, b):
    return all(
        u.equal(v) for u, v in zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    )


@pytest.fixture
def some(train_set):
    return train_set[0][:257], train_set[1][:257]


@pytest.mark.parametrize(
    "objective",
    [
        defend.Plain(),
        defend.Noise(),
        defend.Goodfellow(0.1),
        defend.RandomFGSM(0.1),
        defend.PGD(0.1, 2),
        defend.TRADES(0.1, 2),
        defend.IBP(0.02),
        defend.IBP(0.02, weight=0.5),
    ],
    ids=repr,
)
def test_every_objective_learns(train_set, digits, objective):
    model = mlp((1, 28, 28), 10, hidden=(64,))
    history = fit(model, train_set, objective, learning_rate=0.005)
    assert (predict(model, digits[0]) == digits[1]).float().mean() > 0.75
    assert history.epochs[0].eps == objective.eps


def test_fit_equals_a_hand_written_loop(digits):
    x, y = digits[0].double(), digits[1]
    model = strided((1, 28, 28), 10, channels=(4,), hidden=(8,)).double()
    twin = copy.deepcopy(model)
    fit(
        model,
        (x, y),
        epochs=3,
        batch_size=40,
        optimizer="sgd",
        learning_rate=0.1,
        schedule=[(0, 1)],
        max_grad_norm=0.1,
        l1_decay=0.01,
    )
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        defend.Goodfellow()(twin, x, y).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        optimizer.step()
        for layer in (twin[0], twin[3], twin[5]):
            layer.weight.data -= layer.weight.data.clamp(-0.001, 0.001)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_model_is_handed_back_as_it_came(cnn, some, dtype):
    model = Functional(cnn).to(dtype).eval()
    model.conv2.requires_grad_(False)
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        fit(model, some, seed=0)
    assert not model.training
    assert generator.equal(torch.get_rng_state())
    for new, old in zip(model.parameters(), before.parameters(), strict=True):
        assert (new.dtype, new.stride(), new.grad) == (dtype, old.stride(), None)
        assert new.equal(old) != new.requires_grad


def test_training_in_bfloat16(noisy_net, digits, monkeypatch):
    monkeypatch.setattr(backend, "has_fast_bfloat16", lambda: True)
    for objective in (defend.Goodfellow(0.05), defend.IBP(0.001, weight=0.5)):
        epochs = fit(noisy_net, digits, objective, epochs=8, learning_rate=0.02, ramp=0).epochs
        assert epochs[-1].loss < epochs[0].loss


def test_bfloat16_passes_see_each_update(some, monkeypatch):
    losses = []
    for reduced in (False, True):
        monkeypatch.setattr(backend, "has_fast_bfloat16", lambda answer=reduced: answer)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
        losses.append(
            fit(model, some, defend.Plain(), epochs=3, learning_rate=0.02).epochs[-1].loss
        )
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_resumed_run_ends_with_the_same_bits(noisy_net, some, digits, tmp_path, optimizer):
    def stop(epoch):
        if epoch.epoch == 2:
            raise KeyboardInterrupt

    job = {
        "objective": defend.PGD(steps=2),
        "epochs": 4,
        "validation": digits,
        "seed": 3,
        "optimizer": optimizer,
    }
    unbroken, first, second = (copy.deepcopy(noisy_net) for _ in range(3))
    expected = fit(unbroken, some, **job)
    with pytest.raises(KeyboardInterrupt):
        fit(first, some, resume=tmp_path / "state", on_epoch=stop, **job)
    seen = []
    history = fit(second, some, resume=tmp_path / "state", on_epoch=seen.append, **job)
    assert [epoch.epoch for epoch in seen] == [3, 4]
    assert [e.loss for e in history.epochs] == [e.loss for e in expected.epochs]
    assert same_weights(second, unbroken)
    with pytest.raises(defend.DefendError, match="another training job"):
        fit(second, some, resume=tmp_path / "state")


def test_eps_is_ramped_and_noted_for_evaluation(noisy_net, some):
    history = fit(
        noisy_net, some, defend.Noise(0.2), epochs=4, batch_size=257, ramp=0.5, overshoot=1.5
    )
    assert [epoch.eps for epoch in history.epochs] == pytest.approx([0.075, 0.225, 0.3, 0.3])
    assert noisy_net.training_eps == 0.2


def test_catastrophic_overfitting_is_reported_and_the_best_model_kept(
    noisy_net, some, digits, monkeypatch
):
    probes = iter([0.3, 0.8, 0.02, 0.01])
    monkeypatch.setattr(
        watchdog, "probe", lambda *_: {"fgsm_accuracy": 0.95, "robust_accuracy": next(probes)}
    )
    models = []
    with pytest.warns(UserWarning, match="Catastrophic overfitting in epoch 3"):
        history = fit(
            noisy_net,
            some,
            epochs=4,
            validation=digits,
            select="robust_accuracy",
            on_epoch=lambda _: models.append(copy.deepcopy(noisy_net)),
        )
    assert (history.kept_epoch, history.overfit_epoch) == (2, 3)
    assert same_weights(noisy_net, models[1])


def test_the_probe_tells_masking_from_robustness(digits):
    masked, robust = (
        watchdog.probe(defend.load(name), examples(digits), defend.Linf(0.25))
        for name in ("masked", "fast")
    )
    assert masked["fgsm_accuracy"] - masked["robust_accuracy"] > 0.5
    assert robust["robust_accuracy"] > 0.85


def test_collapse_and_a_loss_that_is_not_finite_stop_with_a_remedy(some):
    dead = mlp((1, 28, 28), 10, hidden=(4,))
    dead[1].bias.data.fill_(-1e3)
    with pytest.raises(defend.TrainingError, match=r"constant guess.*ramp"):
        fit(dead, some, batch_size=4)
    with pytest.raises(defend.TrainingError, match=r"not finite.*learning rate"):
        fit(mlp((1, 28, 28), 10), some, optimizer="sgd", learning_rate=1e30)


def test_a_slow_start_is_not_taken_for_a_collapse(some):
    model = mlp((1, 28, 28), 10)
    model[-1].bias.data[0] = 5  # it guesses 0 for as long as the rate is 0
    late = [(0, 0), (0.7, 0), (0.75, 1), (1, 1)]
    fit(model, some, epochs=6, batch_size=4, schedule=late)
    assert len(model(some[0]).argmax(1).unique()) > 5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "epochs"),
        ({"schedule": "cosine"}, "schedule must list"),
        ({"schedule": [0.1, 0.01]}, "schedule must list"),
        ({"select": "robust_accuracy"}, "validation"),
    ],
)
def test_bad_settings_are_refused(noisy_net, some, settings, cause):
    with pytest.raises(defend.DefendError, match=cause):
        fit(noisy_net, some, **settings)


class Augmented(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, i):
        return torch.rand(3), i


def test_random_augmentation_is_drawn_again_in_each_epoch():
    data = examples(Augmented(), training=True)
    first, second = (torch.cat([x for x, _ in data.batches(4)]) for _ in range(2))
    assert not first.equal(second)


@pytest.mark.parametrize("size", [1, 2, 4, 5, 9, 20])
def test_an_epoch_has_each_example_once_and_respects_a_sampler(size):
    x, y = torch.rand(20, 3), torch.arange(20)
    loader = DataLoader(TensorDataset(x, y), 3, sampler=SubsetRandomSampler(range(9)))
    for source in ((x[:9], y[:9]), loader, Augmented()):
        data = examples(source, training=True)
        labels = [y for _, y in data.batches(size, shuffle=True)]
        assert sorted(torch.cat(labels).tolist()) == list(range(9))
        assert len(labels) == data.steps(size)
        assert min(map(len, labels)) >= min(size, 2)


def test_shifts_move_each_image_whole_and_by_its_own_amount():
    x = torch.zeros(200, 2, 5, 7)
    x[:, :, 2, 3] = 1
    found = shifted(x, 1).nonzero()
    assert found[:, :2].tolist() == x.nonzero()[:, :2].tolist()
    assert found[::2, 2:].equal(found[1::2, 2:])
    assert found[:, 2:].unique(dim=0).tolist() == [[i, j] for i in (1, 2, 3) for j in (2, 3, 4)]
