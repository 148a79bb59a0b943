import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Wrapped, linear, predict

import defend
from defend import Status
from defend.audit.distances import Distances

pytestmark = pytest.mark.portable
PAPER = {"bounds": None, "refine": 0, "candidates": None}
NORMS = pytest.mark.parametrize("norm", [2, math.inf])


def naive_deepfool(model, image, norm):
    """The paper's Algorithm 2 on one image, with the authors' overshoot on the running total."""
    label, total = predict(model, image), torch.zeros_like(image)
    for iteration in range(51):
        point = image + 1.02 * total
        if predict(model, point) != label:
            return point, iteration
        f = model(point)[0].detach()
        w = torch.autograd.functional.jacobian(model, point)[0].flatten(1)
        f, w = f - f[label], w - w[label]
        dual = w.norm(2 if norm == 2 else 1, 1)
        k = (f.abs() / dual).nan_to_num(math.inf).argmin()
        direction = w[k] / dual[k] if norm == 2 else w[k].sign()
        total = total + (f[k].abs() / dual[k] * direction).view_as(image)
    raise AssertionError("the reference did not converge")


@NORMS
def test_paper_settings_equal_a_naive_loop(cnn, digits, norm):
    model, x = cnn.double(), digits[0][:8].double() + 0.01 * torch.rand(8, 1, 28, 28)
    found = defend.deepfool(model, x, norm=norm, **PAPER)
    assert found.algorithm == "the paper's algorithm"
    for image, point, iterations in zip(x, found.adversarial, found.iterations, strict=True):
        expected, count = naive_deepfool(model, image[None], norm)
        torch.testing.assert_close(point, expected[0])
        assert iterations == count


def to_nearest_hyperplane(model, x, norm):
    z, weight, dual = model(x), model.weight, 2 if norm == 2 else 1
    if len(weight) == 1:
        return z[:, 0].abs() / weight.norm(dual)
    gaps, slopes = z.amax(1, True) - z, (weight - weight[z.argmax(1), None]).norm(dual, 2)
    return (gaps / slopes).nan_to_num(math.inf).amin(1)


@NORMS
@pytest.mark.parametrize("classes", [1, 2, 6])
def test_a_linear_model_gives_the_distance_to_the_nearest_hyperplane(norm, classes, device):
    with torch.device("cpu"):  # the same problem on every device
        model, x = linear(100, classes), torch.randn(30, 100).double()
    model, x = model.to(device), x.to(device)
    exact = to_nearest_hyperplane(model, x, norm)
    paper = defend.deepfool(model, x, norm=norm, **PAPER)
    torch.testing.assert_close(paper.distance, 1.02 * exact)
    assert (paper.iterations == 1).all()
    ratio = defend.deepfool(model, x, norm=norm, bounds=None).distance / exact
    assert 1 <= ratio.min() <= ratio.max() < (1.005 if classes <= 2 else 1.01)


@NORMS
def test_refining_never_ends_further_out_than_the_papers_overshoot(norm):
    """Where a third class is near, it may gain nothing."""
    model, x = linear(100, 5), torch.randn(500, 100).double()
    found = defend.deepfool(model, x, norm=norm, bounds=None, candidates=None)
    ratio = found.distance / to_nearest_hyperplane(model, x, norm)
    assert 1 <= ratio.min() <= ratio.mean() < 1.005
    assert ratio.max() < 1.02 + 1e-6


@given(st.integers(0, 999), st.sampled_from([2, math.inf]), st.floats(-0.6, 0.6))
def test_the_box_aware_step_equals_bisection(seed, norm, share):
    torch.manual_seed(seed)
    x, w = (2 * torch.rand(1, 200).double() - 0.5).clamp(0, 1), torch.randn(1, 200).double()
    rise = share * 0.2 * w.abs().sum(1)
    direction, low, high = (w if norm == 2 else w.sign()) * rise.sign(), 0.0, 100.0
    for _ in range(60):
        step = (x + (low + high) / 2 * direction).clamp(0, 1) - x
        low, high = (
            ((low + high) / 2, high)
            if (w * step).sum().abs() < rise.abs()
            else (low, (low + high) / 2)
        )
    ball = defend.L2(1) if norm == 2 else defend.Linf(1)
    torch.testing.assert_close(ball.shortest_step(x, w, rise), step, atol=2e-3, rtol=0)


@NORMS
def test_every_image_is_fooled_alone_in_bounds_and_refinement_helps(cnn, digits, norm):
    x, _ = digits
    found = defend.deepfool(cnn, x, norm=norm)
    assert (found.status == Status.FOOLED).all()
    assert 0 <= found.adversarial.min() <= found.adversarial.max() <= 1
    torch.testing.assert_close(found.distance, (found.adversarial - x).flatten(1).norm(norm, 1))
    for image, point in zip(x, found.adversarial, strict=True):
        assert predict(cnn, point[None]) != predict(cnn, image[None])
    assert (
        found.distance.mean() < 0.97 * defend.deepfool(cnn, x, norm=norm, refine=0).distance.mean()
    )


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize("name", ["masked", "fast"])
def test_defended_models_are_always_fooled(digits, name, norm):
    assert (defend.deepfool(defend.load(name), digits[0], norm=norm).status == Status.FOOLED).all()


def test_the_three_statuses():
    model = linear(2, 1)
    model.weight[:], model.bias[:] = torch.tensor([1.0, 0.0]), -0.5
    x, y = torch.tensor([[0.2, 0.5], [0.2, 0.5]]).double(), torch.tensor([0, 1])
    found = defend.deepfool(model, x, y)
    assert found.status.tolist() == [Status.FOOLED, Status.ALREADY_WRONG]
    assert found.distance.tolist() == pytest.approx([0.3, 0], abs=2e-3)
    model.bias[:] = -2  # the boundary lies outside the bounds
    for beyond in (model, Wrapped(model, before=lambda x: 0 * x)):
        found = defend.deepfool(beyond, x[:1], y[:1])
        assert (found.status.item(), found.distance.item()) == (Status.NOT_FOOLED, math.inf)
        assert found.adversarial.isfinite().all()


def test_summaries_count_a_failure_as_infinitely_far():
    status = torch.tensor([Status.ALREADY_WRONG, Status.FOOLED, Status.FOOLED, Status.NOT_FOOLED])
    found = Distances(
        torch.tensor([0, 1, 3, math.inf]), status, torch.ones(4), torch.full((4,), 10.0)
    )
    assert (found.median, found.rho) == pytest.approx((3, 0.2))


@pytest.mark.parametrize(("norm", "most"), [(1, 4.5), (math.inf, 0.347)])
def test_a_far_first_crossing_is_drawn_in(digits, norm, most):
    """Behind a threshold, the first mistake lies up to twenty times too far out."""
    distance = defend.deepfool(defend.load("fast"), digits[0], norm=norm).distance
    assert distance.sort().values[:10].mean() < most
