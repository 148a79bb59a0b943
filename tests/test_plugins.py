"""A user's objectives, attacks and measures; grids; and Python doing what the commands do."""

from pathlib import Path

import pytest
import torch
from commands import invoke, results
from matplotlib.figure import Figure
from models import ResNet, linear, predict
from torch import nn

import defend
from defend.recipe.recipe import read_recipe

pytestmark = pytest.mark.usefixtures("brief")
IDEA = """
from __future__ import annotations
from pathlib import Path
from typing import Literal
from torch import nn

Path("ran").touch()

def loss(model, x, y, threat, *, Beta: float = 1.0, kind: Literal["a", "b"] = "a"):
    return Beta * nn.functional.cross_entropy(model(x), y)

def blank(model, x, y, threat, *, level: float = 0.0):
    return 0 * x + level

def mean_logit(model, x, y, *, scale: float = 1.0):
    return {"judged": scale, "mean": model(x).mean()}

def net(width: int = 3):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.Linear(width, 10))
"""
SMALL = ["model=mlp", "model.hidden=[8]", "train.epochs=1", "evaluate.n=3"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, unlogged):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("idea.py").write_text(IDEA)


def test_a_functions_keywords_are_typed_recipe_keys():
    (job,) = read_recipe("fast", ["objective=idea.py:loss", "objective.beta=2"]).jobs
    assert (job.objective.eps, job.objective.options) == (0.3, {"Beta": 2.0, "kind": "a"})
    for override, cause in [
        ("objective.bta=2", "Did you mean 'objective.beta'"),
        ("objective.kind=c", "objective.kind"),
        ("objective=idea.py:net", "model, x, y and threat"),
        ("objective=idea.py:los", "Did you mean 'loss'"),
        ("evaluate.attacks=['pgd']", "file.py:name"),
    ]:
        with pytest.raises(defend.DefendError, match=cause):
            read_recipe("fast", ["objective=idea.py:loss", override])


def test_edited_code_is_never_reused_and_a_folder_runs_none(tiny):
    own = ["objective=idea.py:loss", "evaluate.attacks=[{name='idea.py:blank', level=1}]"]
    own += [f"data={tiny}", "train.optimizer=torch.optim:RMSprop"]
    invoke("train", "fast", *SMALL, *own, "--out", "out")
    assert "blank alone" in Path("out/report.html").read_text(encoding="utf-8")
    Path("ran").unlink()
    Path("idea.py").write_text(IDEA.replace("Beta * nn", "2 * Beta * nn"))
    invoke("compare", "out", "--out", "both")
    invoke("evaluate", "out", "--n", 1, "--out", "again")
    assert not Path("ran").exists()
    with pytest.raises(defend.DefendError, match="sha256.objective differs"):
        invoke("train", "fast", *SMALL, *own, "--out", "out")


def test_a_users_attack_is_projected_verified_and_counted():
    """The gradient is hidden from the audit, so only the user's attack knows the way."""
    model, x = linear(20, 1), torch.rand(60, 20).double()
    model.bias[:] = -model(x).median() + 1e-3
    y = predict(model, x)

    def knowing(_, x, y, threat):
        return x + 100 * (1 - 2 * y[:, None]) * model.weight.sign()

    def careless(model, x, y, threat):
        model(x.requires_grad_()).sum().backward()
        return x * torch.nan

    report = defend.evaluate(
        model, (x, y), 0.05, attacks=[careless, knowing], surrogate=lambda x: -model(x)
    )
    exact = defend.fgsm_sweep(model, (x, y), [0.05]).accuracy[0]
    assert report.attacks["knowing"].value == report.robust_accuracy == exact < 0.9
    assert report.attacks["careless"].value == 1
    assert "knowing" in report.broken_by
    with pytest.raises(defend.DefendError, match="one point for each input"):
        defend.evaluate(model, (x, y), 0.05, attacks=[lambda model, x, y, threat: x[0]])


def test_a_users_measure_judges_a_claim(tiny):
    claim = (
        "[[claims]]\nname='c'\npaper=2\ntolerance=0\nmeasure={name='idea.py:mean_logit', scale=2}"
    )
    Path("paper.toml").write_text(claim)
    invoke("reproduce", "paper.toml", *SMALL, f"data={tiny}", "--out", "out")
    (judged,) = results(Path("out"))["claims"]
    mean = defend.load("out")(defend.load_data(tiny, "test")[0]).mean().item()
    assert (judged["verdict"], judged["beside"]) == ("reproduced", {"mean": pytest.approx(mean)})


def test_a_grid_multiplies_variants_and_seeds():
    Path("g.toml").write_text(
        'seeds = [0, 1]\ngrid."objective.eps" = [0.1, {l2 = 2}]\n[variants.a]\n'
        '[variants.b]\nmodel.start = "a"\n[variants.c]\ngrid.train.epochs = [1, 2]'
    )
    recipe = read_recipe("g.toml")
    jobs = {job.name: job for job in recipe.jobs}
    assert len(recipe.jobs) == 16
    assert (jobs["c-eps_l2_2-epochs_2"].eps, jobs["c-eps_l2_2-epochs_2"].train.epochs) == (
        {"l2": 2},
        2,
    )
    assert jobs["b-eps_0.1"].origin.start == "a-eps_0.1"
    assert len(recipe.part(["b"])) == 8
    assert {job.eps for job in read_recipe("g.toml", ["objective.eps=0.2"]).jobs} == {0.2}
    assert len(read_recipe("fast", ['grid."train.epochs"=[1,2,3]']).jobs) == 3
    for grid, cause in [("[1,1]", "twice"), ("3", "must list"), (str([*range(1, 1002)]), "limit")]:
        with pytest.raises(defend.DefendError, match=cause):
            read_recipe("fast", [f"grid.train.epochs={grid}"])


def test_a_recipe_can_ask_for_sizes_and_the_papers_deepfool(tiny):
    asked = ["evaluate.epsilons=[0,0.01]", "evaluate.deepfool=paper"]
    invoke("train", "natural", *SMALL, f"data={tiny}", *asked, "evaluate.n=40", "--out", "out")
    (run,), (x, y) = results(Path("out"))["runs"], defend.load_data(tiny, "test")
    found = defend.deepfool(defend.load("out"), x, y, bounds=None, refine=0, candidates=None)
    rho = (found.distance / x.flatten(1).norm(dim=1))[found.status == defend.Status.FOOLED].mean()
    assert run["fgsm"]["epsilons"] == [0, 0.01, 0.3]
    assert run["deepfool"]["l2"]["algorithm"] == "the paper's algorithm"
    assert run["deepfool"]["l2"]["rho"] == pytest.approx(rho.item(), rel=0.01)


def test_evaluate_takes_a_factorys_arguments_and_a_folder_of_models(tiny, finished):
    torch.save(defend.load("idea.py:net", width=5).state_dict(), "w.pt")
    invoke(
        "evaluate",
        "idea.py:net",
        "width=5",
        "--weights",
        "w.pt",
        "--data",
        tiny,
        "--n",
        1,
        "--out",
        "a",
    )
    invoke("compare", "a", "--factory", "idea.py:net", "--out", "b")
    assert not results(Path("b"))["runs"][0]["measured_again"]
    invoke("evaluate", finished[0], "--n", 1, "--attack", "idea.py:blank", "--out", "c")
    found, trained = (results(folder)["runs"] for folder in (Path("c"), finished[0]))
    assert {run["name"]: run["clean_accuracy"] for run in found} == {
        f"{run['name']}-seed{run['seed']}": run["clean_accuracy"] for run in trained
    }


@pytest.mark.parametrize("kind", ["shipped", "stock", "changed", "own"])
def test_a_saved_model_comes_back_with_its_own_keys(kind, noisy_net, digits):
    model = {"stock": noisy_net.insert(0, defend.Normalize([0.1], [0.3])), "own": ResNet()}.get(
        kind
    ) or defend.load("fast")
    if kind == "changed":
        model.append(nn.Linear(10, 10))
    defend.fit(model, digits, defend.PGD(defend.L2(1), 1), epochs=1, progress=False)
    defend.save(model, "mine.safetensors")
    loaded = (
        defend.load(ResNet(), weights="mine.safetensors")
        if kind == "own"
        else defend.load("mine.safetensors")
    )
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded(digits[0]).equal(model.eval()(digits[0]))
    assert loaded.training_eps == {"l2": 1}


def test_save_keeps_a_file_that_is_not_a_checkpoint(cnn):
    Path("mine.safetensors").write_text("mine")
    with pytest.raises(defend.DefendError, match="mine.safetensors"):
        defend.save(cnn, "mine.safetensors")
    assert Path("mine.safetensors").read_text() == "mine"


def test_python_saves_what_the_commands_save(tiny, digits):
    invoke("compare", "natural", "fast", "--data", tiny, "--n", 8, "--out", "command")
    ranking = defend.compare({"natural": "natural", "fast": defend.load("fast")}, digits, n=8)
    page = ranking.save("python")
    ours, theirs = (results(Path(folder)) for folder in ("python", "command"))
    assert ours["comparison"] == theirs["comparison"]
    assert ranking.robust_accuracy == {r["name"]: r["robust_accuracy"] for r in theirs["runs"]}
    assert "Leaderboard" in page.read_text(encoding="utf-8")
    report = defend.evaluate(defend.load("natural"), digits, n=3)
    report.save("one")
    assert results(Path("one"))["runs"][0]["fgsm"]["accuracy"] == report.fgsm.accuracy
    figure = report.figures()["fgsm"]
    assert isinstance(figure, Figure)
    assert list(figure.axes[0].lines[0].get_ydata()) == report.audited_fgsm.accuracy
    assert report._repr_html_().startswith('<iframe srcdoc="&lt;!doctype')
