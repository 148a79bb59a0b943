"""The tuned path computes what the plain model does."""

import pytest
import torch
from models import Functional, Wrapped
from torch import nn

from defend.backends import backend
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
