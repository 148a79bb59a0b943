import html
import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from commands import Logged, invoke, results
from models import Wrapped
from safetensors.torch import save_file
from torch import nn

import defend
from defend import catalog
from defend.claims import measures as published
from defend.commands import train as experiment
from defend.commands.reproduce import _briefly
from defend.models.architectures import maxout, trades
from defend.models.layers import Maxout
from defend.papers import wong
from defend.papers.goodfellow.measures import rubbish
from defend.papers.goodfellow.models import RBF, rbf_error
from defend.recipe.recipe import read_recipe
from defend.storage.matching import matched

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
    assert (
        claims[3]["measured"] == pytest.approx(10) != claims[3]["beside"]["at the trained weights"]
    )
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert all(claim["name"] in page for claim in claims)
    assert Logged(tmp_path, "claims").summary["claims_reproduced"] == 6

    mixed = results(tmp_path)
    mixed["runs"][0]["environment"]["hardware"] = "abacus"
    assert [machine.count("torch") for machine in _briefly(mixed)["measured_on"]] == [1, 1]


@pytest.mark.parametrize(
    ("paper", "arguments", "left"),
    [
        ("deepfool", ["--only", "fc-deepfool,fc-fgsm"], 10),
        ("tutorial", [], 0),
        ("wong", [], 0),
        ("madry", ["--short"], 0),
        ("trades", ["--short"], 0),
    ],
)
def test_each_paper_runs(paper, arguments, left, tiny, tmp_path):
    small = [f"data={tiny}", "data.validation=70" if paper in ("madry", "trades") else "seeds=[0]"]
    invoke("reproduce", paper, *QUICK, *small, *arguments, "--out", tmp_path)
    assert list(verdicts(tmp_path).values()).count("not run") == left
    assert "Overridden" in results(tmp_path)["departures"][-1]
    assert results(tmp_path)["claims"][0]["altered"]
    if "--short" in arguments:
        assert [run["name"] for run in results(tmp_path)["runs"]] == ["short"]
        assert {claim["shortened"] for claim in results(tmp_path)["claims"]} == {1 / 100}


@pytest.mark.parametrize(
    ("change", "altered"),
    [("seeds=[0]", False), ("variants.rbf.seeds=[0]", False), ("variants.rbf.model=mlp", True)],
)
def test_a_choice_of_seeds_is_not_a_change_of_settings(change, altered):
    assert read_recipe("goodfellow", [change], catalog.papers()).altered == altered


def test_all_of_goodfellows_paper_runs(tiny, tmp_path):
    narrow = tmp_path / "narrow.toml"
    text = catalog.papers()["goodfellow"].read_text(encoding="utf-8")
    text = text.replace('name = "maxout"\n', 'name = "maxout"\nunits = 8\n', 1)
    text = text.replace("units = 1600", "units = 9").replace(
        '\nmodel = "defend', '\nmodel.name = "defend'
    )
    narrow.write_text(text.replace(':Ensemble"', ':Ensemble"\nmodel.count = 2'), encoding="utf-8")
    out = tmp_path / "out"
    shown = invoke("reproduce", narrow, *QUICK, f"data={tiny}", "--short", "--out", out).output
    assert "not run" not in verdicts(out).values()
    assert "0.4%" in shown
    assert all((out / f"figures/paper-{number}.pdf").exists() for number in (2, 3, 4))
    assert "Figure 3." in (out / "report.html").read_text(encoding="utf-8")
    assert json.loads((out / "claims.json").read_bytes())["claims"] == results(out)["claims"]


def test_given_weights_are_judged_whatever_their_names(tiny, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "train", None)
    model = trades((1, 28, 28), 10).eval()
    nn.init.normal_(model[-1].weight)
    names = {
        key: f"{'features' if int(key.split('.')[0]) < 9 else 'classifier'}.layer{key}"
        for key in model.state_dict()
    }
    save_file(
        {names[key]: value for key, value in model.state_dict().items()}, tmp_path / "w.safetensors"
    )
    given = ["--weights", tmp_path / "w.safetensors", f"data={tiny}", *QUICK[2:]]
    invoke("reproduce", "trades", *given, "--out", tmp_path / "out")
    clean = results(tmp_path / "out")["claims"][0]
    assert clean["measured"] == (model(digits[0]).argmax(1) == digits[1]).double().mean().item()
    assert (clean["verdict"], clean["shortened"]) == ("differs", None)
    assert defend.load(tmp_path / "out")(digits[0]).equal(model(digits[0]))
    with pytest.raises(defend.DefendError, match="do not fit"):
        invoke("reproduce", "madry", *given, "data.validation=0")
    with pytest.raises(defend.DefendError, match="which these weights are"):
        invoke("reproduce", "tutorial", *given)


def test_layers_of_one_shape_need_an_order():
    wanted = {"0.weight": torch.zeros(2, 2), "2.weight": torch.zeros(2, 2)}
    first, second = torch.randn(2, 2, 2)
    numbered = matched({"fc10.weight": second, "fc9.weight": first}, wanted, Path("w.safetensors"))
    named = {"z.weight": first, "a.weight": second}
    for found in (numbered, matched(named, wanted, Path("w.pt"))):
        assert found["0.weight"] is first and found["2.weight"] is second
    with pytest.raises(defend.DefendError, match="nothing shows their order"):
        matched(named, wanted, Path("w.safetensors"))


def test_wongs_procedure_is_ours_until_float32_saturates(cnn, digits):
    def loss(objective, model):
        torch.manual_seed(0)
        return objective(model, *digits).item()

    ours, theirs = defend.RandomFGSM(0.3), partial(wong.procedure, threat=defend.Linf(0.3))
    assert loss(theirs, cnn) == pytest.approx(loss(ours, cnn), rel=1e-3)
    confident = Wrapped(cnn, after=lambda z: 1e3 * z)
    assert loss(theirs, confident) < 0.5 * loss(ours, confident)


def test_the_rbf_network_and_rubbish_follow_their_definitions(digits):
    model, x = RBF(), digits[0][:3]
    assert model(x)[:, 0].tolist() == pytest.approx(
        (-math.exp(-4) * x.square().sum((1, 2, 3))).tolist()
    )
    p, y = torch.rand(3, 10), digits[1][:3]
    expected = F.binary_cross_entropy(p, F.one_hot(y, 10).float(), reduction="none").sum(1)
    torch.testing.assert_close(rbf_error(p.log(), y), expected)
    linear = nn.Sequential(nn.Flatten(), nn.Linear(784, 1, bias=False))
    subject = defend.Subject(linear, linear, *digits, x[0], 0)
    assert rubbish(subject, probabilities="sigmoid").float().mean() == pytest.approx(0.5, abs=0.02)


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


def test_a_saturated_loss_is_judged_with_the_exact_figure_beside_it(cnn, digits):
    confident = Wrapped(cnn, after=lambda z: 1e4 * z)
    subject = published.Subject(confident, confident, *digits, digits[0][0], 0)
    figures = {k: v.double().mean() for k, v in published.under_fgsm(subject, 0.3).items()}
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
