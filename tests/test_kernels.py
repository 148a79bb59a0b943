"""The tuned path computes what the plain model does."""

import pytest
import torch
import torch.nn.functional as F
from models import Functional, Wrapped
from torch import nn
from torch.utils.checkpoint import checkpoint

import defend
from defend.backends import backend, products, spectral
from defend.backends.tuning import Tuned
from defend.targets.outputs import pick


def tune(model, x, **keywords):
    return backend.Backend(x.device).tuned(
        model, 0.9 * x + 0.1 * torch.rand_like(x), pick, **keywords
    )


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    return out, torch.autograd.grad(out.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize(
    "geometry",
    [
        {},
        {"stride": 2},
        {"stride": (3, 2), "padding": (2, 1)},
        {"dilation": 2},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"bias": False},
    ],
)
def test_convolutions_and_pooling(channels, geometry):
    conv = nn.Conv2d(channels, 4, (3, 5), **geometry)
    model = nn.Sequential(conv, nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()).double()
    x = torch.rand(3, channels, 14, 16, dtype=torch.float64)
    torch.testing.assert_close(
        outputs_and_gradients(Tuned(model), x), outputs_and_gradients(model, x)
    )
    with torch.no_grad():
        torch.testing.assert_close(Tuned(model)(x), model(x))


@pytest.mark.parametrize(
    ("size", "kernel", "padding"),
    [((12, 12), (5, 5), (0, 0)), ((7, 10), (3, 4), (1, 2)), ((3, 1), (2, 3), (4, 1))],
)
def test_a_convolution_through_spectra_is_torchs(size, kernel, padding, monkeypatch):
    monkeypatch.setattr(spectral, "_MOST_SPECTRUM", 2000)  # so that the batch goes in pieces
    x, weight, bias = given = [torch.randn(s) for s in ((9, 3, *size), (4, 3, *kernel), (4,))]
    for tensor in given:
        tensor.requires_grad_()
    outs = spectral.convolve(x, weight, bias, padding), F.conv2d(x, weight, bias, padding=padding)
    ours, torchs = ([out, *torch.autograd.grad(out.sin().sum(), given)] for out in outs)
    torch.testing.assert_close(ours, torchs, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(*outs, rtol=0, atol=2e-5)


def test_spectra_serve_large_batches_but_never_fgsm(monkeypatch):
    """They would break the ties of pooling on a blank background in another way than torch."""
    layers = nn.Conv2d(1, 32, 2, 2), nn.Conv2d(32, 32, 5, padding=2), nn.MaxPool2d(2)
    model, calls = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 49, 10)), []
    monkeypatch.setattr(spectral, "_MARGIN", 1.0)  # as without AVX-512
    convolve = spectral.convolve
    monkeypatch.setattr(spectral, "convolve", lambda *a: calls.append(1) or convolve(*a))
    x, y = torch.full((64, 1, 28, 28), 0.5), torch.arange(64) % 10
    slope = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)[0]
    x = x.detach()
    assert (defend.fgsm(model, x, y, 0.25) == x + 0.25 * slope.sign()).float().mean() > 0.999
    tuned = tune(model, x[:4])
    calls.clear()
    tuned(x[:1])
    assert not calls
    torch.testing.assert_close(tuned(x), model(x))
    assert calls


def test_a_block_that_runs_again_in_the_backward_pass_does_without_spectra():
    first, block = nn.Conv2d(3, 32, 2, 2), nn.Conv2d(32, 32, 5, padding=2)
    model = Wrapped(first, after=lambda z: checkpoint(block, z, use_reentrant=False).mean((2, 3)))
    x = torch.rand(64, 3, 28, 28)
    ours, plain = (outputs_and_gradients(net, x) for net in (tune(model, x[:4]), model))
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


@pytest.fixture
def kernel_calls(monkeypatch):
    """oneDNN's products on any CPU, with the shape of each result."""
    if (kernel := products._KERNEL) is None:
        pytest.skip("This torch has no oneDNN.")
    shapes = []

    def counted(x, weight, *rest):
        shapes.append((len(x), len(weight)))
        return kernel(x, weight, *rest)

    monkeypatch.setattr(products, "_WIDE", True)
    monkeypatch.setattr(products, "_KERNEL", counted)
    return shapes


@pytest.mark.parametrize("layout", [torch.clone, lambda t: t.T.contiguous().T, lambda t: t[::2]])
def test_onednns_product_is_torchs_to_the_second_derivative(layout, kernel_calls):
    x, weight = (layout(torch.randn(n, 300) / 4).requires_grad_() for n in (200, 180))
    given = x, weight, torch.randn(2 * len(weight))[::2].requires_grad_()

    def derivatives(linear):
        out = linear(*given)
        first = torch.autograd.grad(out.sin().sum(), given, create_graph=True)
        return out, first, torch.autograd.grad(sum(g.square().mean() for g in first), given)

    ours = derivatives(products.linear)
    assert len(kernel_calls) > 3
    torch.testing.assert_close(ours, derivatives(F.linear), rtol=1e-4, atol=1e-4)


def test_an_attack_pays_for_no_gradient_of_the_weights(kernel_calls):
    x = torch.rand(100, 300, requires_grad=True)
    torch.autograd.grad(Tuned(nn.Linear(300, 200))(x).sum(), x)
    assert kernel_calls == [(100, 200), (100, 300)]


def test_an_objective_may_use_torch_func(cnn):
    ours, plain = (
        torch.func.grad(lambda x, net=net: net(x).sum())(torch.ones(1, 1, 28, 28).cumsum(3).sin())
        for net in (Tuned(cnn), cnn)
    )
    torch.testing.assert_close(ours, plain)


def test_a_model_that_flattens_with_view_is_tuned(cnn, digits):
    assert isinstance(tune(Functional(cnn), digits[0][:4]), Tuned)


def test_a_model_that_cannot_be_tuned_runs_as_it_is(cnn, digits):
    def needs_its_layout(x):
        return x.as_strided((len(x), x[0].numel()), (x[0].numel(), 1))

    model = Wrapped(cnn[:6], after=needs_its_layout)
    assert tune(model, digits[0][:4]) is model


def test_hooks_see_what_they_would_have(cnn, digits):
    shapes = []
    cnn[1].register_forward_hook(lambda _, __, out: shapes.append(out.shape[-1]))
    Tuned(cnn)(digits[0])
    assert shapes == [24]


def test_bfloat16_is_for_training_and_only_where_the_model_allows(cnn, digits, monkeypatch):
    monkeypatch.setattr(backend, "has_fast_bfloat16", lambda: True)
    x = digits[0][:4]
    assert not tune(cnn, x).reduced
    tuned = tune(cnn, x, training="auto")
    assert tuned.reduced
    (_, ours), (_, plain) = outputs_and_gradients(tuned, x), outputs_and_gradients(cnn, x)
    for a, b in zip(ours, plain, strict=True):
        assert torch.cosine_similarity(a.flatten(), b.flatten(), 0) > 0.95

    def float32_only(z):
        z.detach().numpy()
        return z

    assert not tune(Wrapped(cnn, after=float32_only), x, training="auto").reduced


def test_interval_bounds_are_never_trained_in_bfloat16(cnn, digits):
    losses = (defend.IBP(0.01)(net, *digits) for net in (Tuned(cnn, bfloat16=True), cnn))
    assert torch.equal(*losses)


def test_large_images_are_tried_in_twos_and_heavy_weights_get_larger_batches():
    def seen(width):
        layers = nn.Conv2d(3, 32, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model, sizes = nn.Sequential(*layers, nn.Linear(32, width), nn.Linear(width, 3)), []
        model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
        defend.fgsm(model, torch.rand(16, 3, 160, 160), None, 0.1)
        return sizes

    light, heavy = seen(8), seen(120_000)
    assert light[0] == 2
    assert (max(light), max(heavy)) == (4, 16)
