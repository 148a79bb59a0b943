"""Projections and steps against independent solutions, and each attack against closed forms."""

import math

import pytest
import torch
from commands import results
from hypothesis import given
from hypothesis import strategies as st
from models import linear, predict
from torch import nn

import defend
from defend import L1, L2, Linf, Union
from defend.audit.cascade import Cascade
from defend.audit.plans import Stage
from defend.targets.target import examine
from defend.threats.box import Box

pytestmark = pytest.mark.portable
BALLS = [Linf(0.09), L2(0.28), L1(0.7), Linf(torch.linspace(0, 0.2, 20))]
EVERY = pytest.mark.parametrize("ball", BALLS, ids=["linf", "l2", "l1", "per feature"])
UNION = Union(*BALLS[:3])


def inputs(count, features=20):
    """A third of the features sit on each bound."""
    return (3 * torch.rand(count, features).double() - 1).clamp(0, 1)


def bisected(point_at, too_far, low=0.0, high=1e6):
    low, high = torch.tensor([[low]]).double(), torch.tensor([[high]]).double()
    for _ in range(100):
        middle = (low + high) / 2
        over = too_far(point_at(middle))[:, None]
        low, high = low.where(over, middle), middle.where(over, high)
    return point_at(low), point_at(high)


def best_response(ball, w, x):
    """The allowed point that lies furthest along w, by other means than the package's."""
    if isinstance(ball, Linf):
        return (x + ball.fitted(x).eps * w.sign()).clamp(0, 1)
    if isinstance(ball, L2):
        return bisected(
            lambda t: (x + t * w).clamp(0, 1), lambda p: (p - x).norm(dim=1) > ball.eps
        )[0]
    point, left, rows = x.clone(), torch.full((len(x),), ball.eps).double(), range(len(x))
    for i in w.abs().argsort(1, descending=True).T:
        point[rows, i] = (x[rows, i] + left * w[rows, i].sign()).clamp(0, 1)
        left -= (point - x)[rows, i].abs()
    return point


def survivors(model, x, y, threat):
    """Exactly which inputs of a linear model keep their class."""
    toward = (model.weight - model.weight[y, None]).unbind(1)
    points = [best_response(ball, w, x) for ball in threat.members for w in toward]
    return torch.stack([predict(model, point) == y for point in points]).all(0)


@EVERY
@given(st.integers(0, 999), st.sampled_from([0.01, 0.2, 5]))
def test_a_projection_is_the_nearest_allowed_point(ball, seed, spread):
    """No allowed point lies further along the residual, which is what makes it the nearest."""
    torch.manual_seed(seed)
    x = inputs(8)
    point, ball = x + spread * torch.randn_like(x), ball.fitted(x)
    found = ball.project(point, x)
    assert 0 <= found.min() <= found.max() <= 1
    assert ball.distance(found, x).max() <= ball.size * (1 + 1e-9)
    assert ((point - found) * (best_response(ball, point - found, x) - found)).sum(1).max() < 1e-9
    torch.testing.assert_close(
        ball.fitted(x.float()).project(point.float(), x.float()), found.float()
    )


@EVERY
@given(st.integers(0, 999))
def test_the_furthest_point_and_random_points(ball, seed):
    torch.manual_seed(seed)
    x = inputs(8)
    w, ball = torch.randn_like(x), ball.fitted(x)
    torch.testing.assert_close(ball.furthest(w, x), best_response(ball, w, x))
    torch.testing.assert_close(ball.project(point := ball.sample(x), x), point)
    assert ball.distance(point, x).mean() > ball.size / 2


@pytest.mark.parametrize("ball", [L2(1), L1(1)], ids=repr)
def test_a_step_spends_nothing_against_a_bound(ball):
    x = inputs(8)
    step = ball.steepest(torch.randn_like(x), x)
    torch.testing.assert_close(ball.length(step), torch.ones(8).double())
    assert not (((x == 0) & (step < 0)) | ((x == 1) & (step > 0))).any()


@pytest.fixture
def problem():
    model, x = linear(20, 4), inputs(150)
    return model, x, predict(model, x)


@EVERY
@pytest.mark.parametrize(
    "stages",
    [
        [Stage("apgd", 30, 1)] * 3,
        [Stage("apgd-targeted", 20, 1, (rank,)) for rank in range(3)],
        [Stage("narrowing", 30, 1, (0, 1, 2))],
        [Stage("narrowing", 30, 1, (0, 1, 2), reach=7, fade=0.75)],
        [Stage("fab", 20, 1, (0, 1, 2))],
        [Stage("square", 600, 1)] * 2,
    ],
    ids=lambda stages: stages[0].attack,
)
def test_each_attack_of_the_audit_alone_finds_a_linear_models_mistakes(ball, stages, problem):
    model, x, y = problem
    with examine(model, x, Box(0.0, 1.0)) as target:
        cascade = Cascade(target, x, y, ball.fitted(x), torch.zeros(len(x), dtype=torch.bool))
        for stage in stages:
            cascade.run(stage, target.backend.generator(0))
    exact, found = survivors(model, x, y, ball), cascade.right > 0
    assert (~exact).sum() > 20
    assert found[exact].all()
    missed = {"apgd": 0.1, "square": 0.1 if ball.is_box else 0.4}.get(stages[0].attack, 0.05)
    assert (found & ~exact).sum() <= missed * (~exact).sum()


@pytest.mark.parametrize("threat", [*BALLS, UNION], ids=lambda threat: threat.symbol)
def test_the_audit_and_pgd_find_a_linear_models_exact_robust_accuracy(threat, problem):
    model, x, y = problem
    report, exact = defend.evaluate(model, (x, y), threat), survivors(model, x, y, threat)
    assert [attack is None for attack in report.broken_by] == exact.tolist()
    assert (predict(model, report.adversarial) == y).equal(exact)
    assert threat.fitted(x).distance(report.adversarial, x).max() <= threat.size * (1 + 1e-9)
    assert report.worst_case.at(threat.size) == report.robust
    assert (report.certified is None) == (not threat.is_box)
    for ball in threat.members if threat is UNION else ():
        assert report.members[ball.name].value == int(survivors(model, x, y, ball).sum()) / len(x)
    left = predict(model, defend.pgd(model, x, y, threat)) == y
    assert left[exact].all()
    assert (left & ~exact).sum() <= 0.1 * (~exact).sum()


@EVERY
def test_every_size_gets_the_whole_cascade_at_full_effort(ball, problem, monkeypatch):
    """Without DeepFool's distances, only the cascade at each size can draw this curve."""
    model, x, y = (problem[0], problem[1][:30], problem[2][:30])
    sizes = [ball.size / 2, 1.5 * ball.size, 3 * ball.size]
    monkeypatch.setattr(
        "defend.audit.evaluate.stages_for",
        lambda *_, **__: [Stage("fab", 20, 1, (0, 1, 2))],
    )
    monkeypatch.setattr(
        "defend.audit.block._Block.begun",
        lambda self, member, _, begun=defend.audit.block._Block.begun: begun(self, member, []),
    )
    report = defend.evaluate(model, (x, y), ball, epsilons=sizes, effort="full")
    assert report.cascaded == tuple(sorted([*sizes, ball.size]))
    for size in report.cascaded:
        exact = survivors(model, x, y, ball.resized(size)).double().mean()
        assert report.worst_case.at(size).value == pytest.approx(exact.item())


def test_deepfool_in_l1_finds_the_steepest_feature():
    model, x = linear(30, 1), torch.randn(20, 30).double()
    ratio = defend.deepfool(model, x, norm=1, bounds=None).distance / model(x)[:, 0].abs()
    assert (
        1
        <= (ratio * model.weight.abs().max()).min()
        <= (ratio * model.weight.abs().max()).max()
        < 1.03
    )


def test_a_feature_with_an_open_side_is_saved_and_read_back(tmp_path):
    bounds, data = (0, [1, math.inf]), (torch.rand(5, 2), 0)
    defend.evaluate(nn.Linear(2, 2), data, 0.1, bounds=bounds).save(tmp_path)
    assert Box.of(results(tmp_path)["runs"][0]["bounds"]).high.tolist() == bounds[1]


def test_bounds_and_budgets_for_each_channel():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    x, high = torch.rand(6, 3, 4, 4), torch.tensor([1.0, 2.0, 30.0])
    for shaped in (high, high.view(3, 1, 1), high.tolist()):
        found = defend.pgd(model, x, eps=[0.0, 0.1, 20], bounds=(0, shaped), steps=2)
        step = (found - x).abs().amax((0, 2, 3))
        assert step[0] == 0 < step[1] <= 0.1001 < 1 < step[2] <= 20
    assert defend.evaluate(model, (x, 0), bounds=(0, high)).threat.spec == pytest.approx(
        (0.3, 0.6, 9)
    )
    with pytest.raises(defend.DefendError, match=r"shape \(5,\).*\(3, 4, 4\)"):
        defend.fgsm(model, x, eps=[0.1] * 5)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: L2(-1), "at least 0"),
        (lambda: L1([1, 2]), "one number"),
        (lambda: Union(L2(1), L2(2)), "each norm once"),
        (lambda: Union(0.3), "takes threats"),
        (lambda: defend.IBP(L2(1)), "L∞ budget"),
        (lambda: defend.PGD({"l3": 1}), "Unknown norm"),
        (
            lambda: defend.pgd(nn.Linear(2, 2), torch.rand(2, 2), eps=L2(1), norm=1),
            "Leave out norm",
        ),
    ],
)
def test_bad_threats_are_refused(make, cause):
    with pytest.raises(defend.DefendError, match=cause):
        make()


@pytest.mark.parametrize("threat", [*BALLS, UNION], ids=lambda threat: threat.symbol)
def test_objectives_reach_a_linear_models_worst_case(threat):
    model, x = linear(20, 1), inputs(50)
    y = predict(model, x)
    w = (1 - 2 * y[:, None]) * model.weight

    def losses(point):
        return nn.functional.softplus((1 - 2 * y) * model(point)[:, 0])

    worst = torch.stack([losses(best_response(b, w, x)) for b in threat.members]).amax(0).mean()
    assert defend.Goodfellow(threat, alpha=0)(model, x, y).item() == pytest.approx(worst.item())
    assert 0.97 * worst < defend.PGD(threat, steps=10)(model, x, y) <= worst + 1e-9
    found = defend.maximise(model, x, lambda z: nn.functional.cross_entropy(z, y), threat, steps=10)
    assert 0.97 * worst < losses(found).mean() <= worst + 1e-9
    clean = losses(x).mean()
    for objective in (defend.RandomFGSM(threat), defend.TRADES(threat, beta=3)):
        assert 1.03 * clean < objective(model, x, y)
    assert defend.Noise(threat, "sign")(model, x, y) != clean


def test_a_union_can_train_on_one_member_in_each_step():
    model, x = linear(20, 1), inputs(50)
    y, drawn = predict(model, x), defend.Goodfellow(UNION, union="random")
    alone = {round(float(defend.Goodfellow(ball)(model, x, y)), 9) for ball in UNION.members}
    assert {round(float(drawn(model, x, y)), 9) for _ in range(30)} == alone
