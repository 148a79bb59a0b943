import html
import math

import pytest
import torch
from commands import Logged, invoke, results
from models import Wrapped
from torch import nn

import defend
from defend import catalog
from defend.commands import train as experiment
from defend.models.architectures import maxout
from defend.models.layers import Maxout
from defend.papers import measures as published
from defend.papers.claims import Claim
from defend.recipe.recipe import read_recipe

pytestmark = pytest.mark.usefixtures("brief")

QUICK = ["seeds=[0]", "train.epochs=1", "evaluate.n=1", "evaluate.effort=default"]


def verdicts(folder):
    return {claim["name"]: claim["verdict"] for claim in results(folder)["claims"]}


def test_linearity_reproduces_in_parts(tmp_path, monkeypatch):
    command = ["reproduce", "linearity", "seeds=[0,1]", "evaluate.n=2", "--out", tmp_path]
    shown = invoke(*command, "--plan").output
    assert "features-1000" in shown.split("About")[0]
    assert set(verdicts(tmp_path).values()) == {"not run"}
    invoke(*command, "--only", "features-1000")
    assert list(verdicts(tmp_path).values()).count("not run") == 2
    invoke(*command)
    assert set(verdicts(tmp_path).values()) == {"reproduced"}

    monkeypatch.setattr(experiment, "train", None)
    assert "6 reproduced" in invoke(*command).output
    claims = results(tmp_path)["claims"]
    assert claims[2]["values"] == pytest.approx([1, 1], abs=1e-12)
    assert claims[3]["spread"] > 0
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert all(claim["name"] in page for claim in claims)
    assert Logged(tmp_path, "claims").summary["claims_reproduced"] == 6


@pytest.mark.parametrize(
    ("paper", "only", "judged"),
    [
        ("goodfellow", "logistic,maxout,adversarial,sign-noise", 15),
        ("deepfool", "fc-deepfool,fc-fgsm", 8),
        ("tutorial", "", 14),
        ("wong", "", 3),
        ("madry", "", 5),
        ("trades", "", 3),
    ],
)
def test_each_paper_runs(paper, only, judged, tiny, tmp_path):
    small = [f"data={tiny}", "data.validation=70" if paper in ("madry", "trades") else "seeds=[0]"]
    invoke("reproduce", paper, *QUICK, *small, "--only", only, "--out", tmp_path)
    assert sum(verdict != "not run" for verdict in verdicts(tmp_path).values()) == judged
    assert "Overridden" in results(tmp_path)["departures"][-1]


def test_the_recipes_have_the_papers_schedules():
    def first(paper, variant=None):
        jobs = read_recipe(paper, shipped=catalog.papers()).jobs
        return next(job for job in jobs if variant in (None, job.name))

    train = first("goodfellow", "adversarial").train
    for updates in (0, 20_000, 100_000, 150_000):
        expected = 0.1 / 1.000004**updates
        assert train.learning_rate * train.share_at(updates / 150_000) == pytest.approx(
            expected, rel=0.004
        )
    madry = first("madry")
    assert madry.train.epochs * (60_000 - madry.data.validation) / madry.train.batch_size == 100_000
    rates = [
        0.01 * first("trades").train.share_at((epoch - 0.5) / 100) for epoch in (54, 55, 75, 90)
    ]
    assert rates == pytest.approx([1e-2, 1e-3, 1e-4, 1e-5])


@pytest.mark.parametrize(
    ("rule", "values", "verdict"),
    [
        ({"tolerance": 0.1}, [0.3, 0.6], "reproduced"),
        ({"tolerance": 0.01}, [0.3, 0.6], "differs"),
        ({"at_most": 0.2}, [0.25], "differs"),
        ({"at_least": 0.2}, [0.25], "reproduced"),
        ({"at_least": 0.2}, [0.25, math.nan], "differs"),
        ({"at_least": 0.2}, [], "not run"),
    ],
)
def test_verdicts(rule, values, verdict):
    claim = Claim("claim", "variant", {"name": "clean_error"}, 0.5, **rule)
    assert claim.judged([{published.VALUE: value} for value in values])["verdict"] == verdict


def test_a_saturated_loss_is_judged_with_the_exact_figure_beside_it(cnn, digits):
    confident = Wrapped(cnn, after=lambda z: 1e4 * z)
    subject = published.Subject(confident, confident, *digits, digits[0][0], 0)
    figures = published.under_fgsm(subject, 0.3)
    assert figures[published.VALUE] > 0.8
    assert (
        figures["exact gradient"] == defend.fgsm_sweep(confident, digits, [0.3]).accuracy[0] < 0.2
    )


def test_maxout_is_a_maximum_and_its_input_dropout_does_not_rescale():
    z = torch.randn(6, 15)
    assert Maxout(5)(z).equal(z.view(6, 5, 3).amax(1))
    dropout, ones = maxout((1, 28, 28), 10)[1], torch.ones(50, 784)
    assert dropout(ones).unique().tolist() == pytest.approx([0, 1])
    assert dropout(ones).mean() == pytest.approx(0.8, abs=0.01)
    assert dropout.eval()(ones).equal(ones)


def test_weight_norms_are_capped(train_set):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    defend.fit(model, train_set, defend.Plain(), epochs=1, max_weight_norm=0.5, progress=False)
    assert model[1].weight.norm(dim=1).max().item() == pytest.approx(0.5, abs=1e-4)
