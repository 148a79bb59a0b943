"""Optimisers, schedulers, callbacks, averaging and augmentation, and resuming with each."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import defend
from defend.training import loop, watchdog
from defend.training.augmentation import warped
from defend.training.muon import orthogonalised


def fit(model, data, objective=None, **settings):
    job = {"epochs": 3, "batch_size": 8, "seed": 0, "progress": False}
    return defend.fit(model, data, objective, **job | settings)


@pytest.fixture
def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 6), nn.Tanh(), nn.Linear(6, 10)).double()


@pytest.mark.parametrize(
    ("make", "schedule"),
    [
        (partial(optim.RMSprop, lr=1e-3), partial(lr_scheduler.StepLR, step_size=1)),
        (partial(optim.SGD, lr=0.1), partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=3)),
        (partial(optim.LBFGS, max_iter=3), None),
    ],
)
@pytest.mark.parametrize("made", [False, True])
def test_any_optimiser_and_scheduler_equal_a_hand_written_loop(make, schedule, made, net, digits):
    (x, y), twin = (digits[0].double(), digits[1]), copy.deepcopy(net)
    own = make(net.parameters()) if made else make
    scheduler = schedule(own) if made and schedule else schedule
    fit(net, (x, y), defend.Plain(), batch_size=40, optimizer=own, scheduler=scheduler)
    optimizer = make(twin.parameters())
    scheduler = schedule and schedule(optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(twin(x), y)).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        scheduler and scheduler.step()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_when_a_scheduler_steps(net, digits):
    def rates(**settings):
        steps, halving = [], partial(lr_scheduler.ExponentialLR, gamma=0.5)
        fit(
            net,
            digits,
            batch_size=20,
            learning_rate=0.08,
            scheduler=halving,
            on_step=steps.append,
            epochs=2,
            **settings,
        )
        assert [(step.step, step.epoch) for step in steps] == [(1, 1), (2, 1), (3, 2), (4, 2)]
        return [step.learning_rate for step in steps]

    assert rates() == [0.08, 0.08, 0.04, 0.04]
    assert rates(scheduler_every="step", optimizer=optim.Adagrad) == [0.08, 0.04, 0.02, 0.01]
    with pytest.raises(defend.DefendError, match="another model's weights"):
        fit(net, digits, optimizer=optim.SGD(nn.Linear(2, 2).parameters()))


def test_training_stops_early_on_a_plateau_or_when_told(net, digits, monkeypatch):
    def stop(step):
        if step.step == 7:
            raise defend.Stop

    assert len(fit(net, digits, epochs=9, on_step=stop).epochs) == 2
    scores = iter([0.3, 0.6, 0.5, 0.55, 0.9])
    monkeypatch.setattr(watchdog, "probe", lambda *_: {"robust_accuracy": next(scores)})
    history = fit(net, digits, epochs=9, validation=digits, patience=2)
    assert (len(history.epochs), history.kept_epoch) == (4, 2)


def test_the_average_of_the_weights_is_what_is_kept(net, digits):
    mean = net[1].weight.detach().clone()

    def follow(step):
        mean.lerp_(net[1].weight.detach(), 1 - min(0.5, step.step / (9 + step.step)))

    fit(net, digits, average=0.5, on_step=follow, validation=digits, schedule=[(0, 1)])
    torch.testing.assert_close(net[1].weight, mean)


def test_muon_equals_torchs_on_a_hidden_matrix(digits):
    assert (torch.linalg.svdvals(orthogonalised(torch.randn(30, 8))) - 1).abs().max() < 0.35
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.Linear(8, 16), nn.Linear(16, 10))
    twin, before = copy.deepcopy(model), model[2].weight.detach().clone()
    fit(
        model,
        digits,
        defend.Plain(),
        batch_size=40,
        optimizer="muon",
        learning_rate=0,
        schedule=[(0, 1)],
    )
    theirs = optim.Muon([twin[2].weight], 0.02, weight_decay=0, momentum=0.9)
    for _ in range(3):
        twin.zero_grad()
        F.cross_entropy(twin(digits[0]), digits[1]).backward()
        theirs.step()
    ours, expected = model[2].weight - before, twin[2].weight - before
    assert (ours - expected).norm() < 0.1 * expected.norm()  # theirs rounds to bfloat16


def test_affine_maps_move_each_image_its_own_way_and_add_no_grey(digits):
    x = (digits[0][:1] > 0.5).float().expand(20, -1, -1, -1)
    found = warped(x, 0.15)
    assert found.unique().tolist() == [0, 1]
    assert len(found.unique(dim=0)) == 20
    assert 0 < (found - x).abs().mean() < 0.08
    assert warped(x, 0).equal(x)


def test_a_users_augmentation_and_objective_are_what_is_trained_on(net, digits):
    seen = []

    def objective(model, x, y, threat, *, scale: float = 1.0):
        seen.append((float(x.mean()) > 0.5, int(y.max()) == 0, threat))
        return scale * F.cross_entropy(model(x), y, reduction="none")

    def augment(x, y):
        return 1 - x, 0 * y

    job = {"eps": defend.L2(2), "ramp": 0, "epochs": 2, "augment_until": 0.5}
    fit(net, digits, partial(objective, scale=2), augment=augment, **job)
    assert seen == [(True, True, defend.L2(2))] * 5 + [(False, False, defend.L2(2))] * 5
    assert net.training_eps == {"l2": 2}
    with pytest.raises(defend.DefendError, match="After augment.*outside the bounds"):
        fit(net, digits, augment=lambda x: x - 0.13)
    with pytest.raises(defend.DefendError, match="must return a loss"):
        fit(net, digits, lambda model, x, y, threat: 1.0)


class Noisy(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.x[i] * torch.rand(()), self.y[i]


def own_optimiser(model):
    optimizer = optim.NAdam(model.parameters())
    return {"optimizer": optimizer, "scheduler": lr_scheduler.MultiStepLR(optimizer, [1, 2])}


@pytest.mark.parametrize("by", ["an error in a callback", "the clock"])
@pytest.mark.parametrize(
    "settings",
    [
        lambda m, d: {"optimizer": "muon", "average": 0.9, "affine": 0.1, "validation": d},
        lambda m, d: {"optimizer": "powerprop", "focus": 0.5},
        lambda m, d: own_optimiser(m) | {"augment": lambda x: x * torch.rand(())},
        lambda m, d: {
            "data": DataLoader(Noisy(*d), 7, shuffle=True),
            "objective": defend.AWP(0.1, 1),
        },
        lambda m, d: {
            "objective": defend.PGD(defend.Union(defend.L2(1), defend.L1(4)), 1, union="random")
        },
    ],
)
def test_a_run_resumes_from_within_an_epoch_to_the_same_bits(
    settings, by, noisy_net, digits, tmp_path, monkeypatch
):
    def run(**more):
        model = copy.deepcopy(noisy_net)
        history = fit(model, **{"data": digits} | settings(model, digits) | more)
        return model.state_dict(), [(e.loss, e.learning_rate) for e in history.epochs]

    def interrupt(step):
        if step.step == 8:
            if by == "the clock":  # as a kill would, it leaves no chance to save
                monkeypatch.setattr(loop._Loop, "_save", lambda *_: None)
            raise KeyboardInterrupt

    expected, steps = run(), []
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(loop, "_CLOCK_STEPS", 2)
    with pytest.raises(KeyboardInterrupt):
        run(resume=tmp_path / "state", on_step=interrupt)
    found = run(resume=tmp_path / "state", on_step=steps.append)
    assert steps[0].step == (8 if by == "the clock" else 9)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_large_model_skips_saves_but_never_the_last(net, digits, tmp_path, monkeypatch):
    def look(_):
        saved.append((tmp_path / "state").exists())

    saved = []
    monkeypatch.setattr(loop, "_BYTES_A_SECOND", 1)
    fit(net, digits, resume=tmp_path / "state", on_epoch=look)
    assert saved == [False, False, True]


def test_mart_equals_its_formula(net, digits):
    (x, y), objective = (digits[0].double(), digits[1]), defend.MART(0.1, beta=6)
    torch.manual_seed(1)
    p, q = net(x).softmax(1), net(defend.PGD(0.1).worst_case(net, x, y, 0.1)).softmax(1)
    rival = (q * (1 - F.one_hot(y, 10))).amax(1)
    boosted = -q[range(40), y].log() - (1 - rival).log()
    expected = (boosted + 6 * (p * (p / q).log()).sum(1) * (1 - p[range(40), y])).mean()
    torch.manual_seed(1)
    found = objective(net, x, y)
    slopes = [torch.autograd.grad(loss, net[1].weight) for loss in (found, expected)]
    torch.testing.assert_close((found, slopes[0]), (expected, slopes[1]))


def test_weight_perturbation_equals_the_papers_procedure(net, digits):
    """Add the perturbation to the weights, take the gradient there, and take it off again."""
    (x, y), twin = (digits[0].double(), digits[1]), copy.deepcopy(net)
    torch.manual_seed(1)
    attacked = defend.PGD(0.1).worst_case(twin, x, y, 0.1)
    F.cross_entropy(twin(attacked), y).backward()
    for layer in (twin[1], twin[3]):
        weight = layer.weight.data
        weight += 0.05 * weight.norm() * layer.weight.grad / layer.weight.grad.norm()
    twin.zero_grad()
    F.cross_entropy(twin(attacked), y).backward()
    torch.manual_seed(1)
    defend.AWP(0.1, gamma=0.05)(net, x, y).backward()
    torch.testing.assert_close(*([w.grad for w in model.parameters()] for model in (net, twin)))


def test_inputs_that_are_not_images_are_not_shifted():
    x, seen = torch.rand(4, 6), []
    with pytest.warns(UserWarning, match="not images"):
        job = {"epochs": 1, "shift": 1, "affine": 0.1, "augment": lambda x: seen.append(x) or x}
        defend.fit(nn.Linear(6, 2), (x, [0, 1, 0, 1]), **job)
    assert seen[0].sum() == pytest.approx(x.sum())


def test_focus_keeps_the_hardest_examples_and_a_few_by_chance():
    model, seen = nn.Linear(1, 2), []
    model.load_state_dict({"weight": torch.tensor([[1.0], [-1.0]]), "bias": torch.zeros(2)})
    x, y = torch.linspace(0, 1, 32)[:, None], (torch.arange(32) == 31).long()

    def recording(model, x, y, eps):
        seen.append(set((31 * x[:, 0]).round().int().tolist()))
        return F.cross_entropy(model(x), y)

    fit(model, (x, y), recording, epochs=20, batch_size=32, focus=0.25, learning_rate=0)
    assert all(len(kept) == 8 and kept > {31, 0, 1, 2, 3, 4} for kept in seen)
    assert len(set().union(*seen)) > 16


def test_powerprop_is_adam_on_the_roots_of_the_weights(digits):
    x, y = digits[0].double().flatten(1), digits[1]
    model = nn.Linear(784, 10).double()
    root = (model.weight.sign() * model.weight.abs().sqrt()).detach().requires_grad_()
    bias = model.bias.detach().clone().requires_grad_()
    groups = [{"params": [root], "weight_decay": 0.1}, {"params": [bias], "weight_decay": 0}]
    adam = optim.AdamW(groups, 0.01, (0.9, 0.99))
    for _ in range(3):
        adam.zero_grad()
        F.cross_entropy(F.linear(x, root * root.abs(), bias), y).backward()
        root.grad /= 2
        adam.step()
    job = {"learning_rate": 0.01, "weight_decay": 0.1, "schedule": [(0, 1)], "batch_size": len(x)}
    fit(model, (x, y), defend.Plain(), optimizer="powerprop", **job)
    torch.testing.assert_close([model.weight, model.bias], [root * root.abs(), bias])

    nn.init.zeros_(model.weight)
    fit(model, (x, y), defend.Plain(), optimizer="powerprop", **job)
    assert model.weight.abs().max() > 1e-4
