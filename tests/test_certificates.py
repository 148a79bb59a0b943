"""Interval bounds hold on random networks, and what they cannot follow is named."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Functional, ResNet, Wrapped, linear, predict
from torch import nn

import defend
from defend.bounds import margins
from defend.bounds.margins import worst_logits

pytestmark = [pytest.mark.usefixtures("brief"), pytest.mark.portable]


def normal(module):
    for tensor in (*module.parameters(), *(b for n, b in module.named_buffers() if "mean" in n)):
        nn.init.normal_(tensor)
    return module.double().eval().requires_grad_(False)


def added_in_place(x, step):
    out = step(x).clone()
    out += x
    return F.relu(out, inplace=True)


def number():
    return torch.randn(2, 1, 1, dtype=torch.float64)


# Each makes a function from (N, 2, 2, 2) to the same shape.
STEPS = [
    lambda: normal(nn.Conv2d(2, 2, 3, padding=1, padding_mode=random.choice(["zeros", "reflect"]))),
    lambda: normal(nn.ConvTranspose2d(2, 2, 3, padding=1)),
    lambda: normal(nn.BatchNorm2d(2)),
    lambda: normal(nn.Linear(2, 2)),
    lambda: normal(nn.PReLU(2)),
    lambda: random.choice(
        [
            nn.ReLU(),
            nn.SiLU(),
            nn.GELU(),
            nn.Mish(),
            nn.Hardswish(),
            nn.ELU(),
            nn.Softplus(),
            nn.Tanh(),
            nn.ReLU6(),
        ]
    ),
    lambda: nn.LeakyReLU(random.uniform(-1, 1)),
    lambda: normal(defend.Threshold()),
    lambda: normal(defend.Contrast()),
    lambda: random.choice([nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1), nn.Dropout().eval()]),
    lambda: lambda x, a=number(), b=number(): (a - x) / b,
    lambda: lambda x, a=number(): torch.sub(a * x, x.abs(), alpha=-2).neg(),
    lambda: lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    lambda: lambda x: torch.cat([x[:, 1:], -x[:, :1]], 1).permute(0, 1, 3, 2).clamp(-1, 2),
    lambda: lambda x: torch.max(x, x.max(1, keepdim=True)[0] / 2).reshape(len(x), -1).view_as(x),
    lambda: lambda x, w=torch.randn(2, 2).double(): (4 * x @ w).round(),
    lambda: lambda x, step=normal(nn.Conv2d(2, 2, 1)): added_in_place(x, step),
]
HEADS = [lambda z: z, lambda z: z.log_softmax(1), lambda z: -2 * z, lambda z: z[:, :1]]


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.sampled_from(HEADS),
    st.integers(0, 999),
    st.floats(0, 0.3),
)
def test_bounds_hold_at_every_corner_and_inside(makers, head, seed, eps):
    torch.manual_seed(seed)
    random.seed(seed)
    steps, last = [make() for make in makers], normal(nn.Linear(8, 3))

    def model(x):
        for step in steps:
            x = step(x)
        return head(last(torch.flatten(x, 1)))

    x, y = torch.rand(5, 2, 2, 2).double(), torch.randint(2, (5,))
    shares = torch.tensor([*itertools.product([0.0, 1.0], repeat=8), *torch.rand(200, 8).tolist()])
    points = torch.lerp(
        (x - eps).clamp(0, 1), (x + eps).clamp(0, 1), shares.double().view(-1, 1, 2, 2, 2)
    )

    def leads(points):
        logits = model(points.flatten(0, 1)).view(len(points), 5, -1)
        logits = F.pad(logits, (1, 0)) if logits.shape[2] == 1 else logits
        return logits - logits[:, range(5), y, None]

    with torch.no_grad():
        assert (leads(points) <= worst_logits(model, x, y, defend.Linf(eps)) + 1e-4).all()
        torch.testing.assert_close(worst_logits(model, x, y, defend.Linf(0)), leads(x[None])[0])


@pytest.mark.parametrize(
    "form",
    [
        Functional,
        lambda cnn: torch.export.export(cnn, (torch.rand(3, 1, 28, 28),)),
        lambda cnn: Wrapped(cnn, after=lambda z: {"logits": z.softmax(1)}),
    ],
    ids=["class", "exported", "probabilities"],
)
def test_other_forms_of_a_model_get_the_same_certificates(form, cnn, digits):
    found, expected = (defend.evaluate(m, digits, 0.003, n=8) for m in (form(cnn), cnn))
    assert expected.certified_accuracy > 0
    assert found.ledger.certified == expected.ledger.certified


def test_layers_and_hooks_that_turn_the_input_round_are_followed():
    model, x = linear(8, 3), torch.rand(80, 8).double()
    y, flip, front = predict(model, x), defend.Normalize(1.0, 1.0).double(), nn.Identity()
    expected = defend.evaluate(model, (x, y), 0.1).ledger.certified
    flip.std.neg_()
    assert defend.evaluate(nn.Sequential(flip, model), (1 - x, y), 0.1).ledger.certified == expected
    with nn.modules.module.register_module_forward_hook(
        lambda m, _, out: 1 - out if m is front else None
    ):
        found = defend.evaluate(nn.Sequential(front, model), (1 - x, y), 0.1)
    assert found.ledger.certified == expected


def written_through_a_view(x):
    x = x.clone()
    x.view(-1).neg_()
    return x


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (lambda x: F.layer_norm(x, [8]), "layer_norm has no interval rule"),
        (lambda x: x.sin(), "sin has no"),
        (lambda x: (x > 0.5).double(), "comparison"),
        (lambda x: x if x.sum() else -x, "branch"),
        (lambda x: x / (1 + x), "Dividing"),
        (
            lambda x: F.avg_pool2d(x[:, None, None], 1, divisor_override=-1).flatten(1),
            "negative divisor",
        ),
        (lambda x: F.batch_norm(x, None, None, training=True), "own statistics"),
        (lambda x: x.half().double(), "half"),
        (written_through_a_view, "through a view"),
        (lambda x: x if isinstance(x, torch.Tensor) else -x, "something else"),
    ],
)
def test_the_report_names_what_has_no_rule(before, reason):
    x = torch.rand(4, 8).double()
    report = defend.evaluate(Wrapped(linear(8, 3), before), (x, 0), 0.0)
    assert report.certified is None
    assert reason in report.uncertified
    assert reason in str(report)


def test_a_broken_certificate_is_an_error(cnn, digits, monkeypatch):
    monkeypatch.setattr(margins, "_ROUNDINGS", -torch.inf)
    with pytest.raises(defend.DefendError, match="certified an image that an attack broke"):
        defend.evaluate(cnn, digits, 0.3, n=3)


def test_a_resnet_trains_with_ibp_and_is_certified(train_set, digits):
    model, job = ResNet(), {"epochs": 2, "batch_size": 64, "learning_rate": 0.01, "progress": False}
    defend.fit(model, tuple(t[:5000] for t in train_set), defend.IBP(0.05), **job)
    report = defend.evaluate(model, digits)
    assert 0.5 < report.certified_accuracy <= report.robust_accuracy
