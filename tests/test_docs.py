"""The examples in the docs run."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from commands import invoke, results

from defend.recipe.recipe import read_recipe

pytestmark = pytest.mark.usefixtures("brief")
ROOT = Path(__file__).parent.parent


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/training.md", "docs/attacks.md", "docs/evaluation.md", "docs/threats.md"],
)
def test_python_examples(page):
    exec(blocks(page, "python"), {})


def test_the_example_recipe(tmp_path):
    (tmp_path / "example.toml").write_text(blocks("docs/recipes.md", "toml"), encoding="utf-8")
    assert len(read_recipe(str(tmp_path / "example.toml")).jobs) == 6


def test_from_a_users_module_to_a_robust_model(tmp_path, monkeypatch):
    page, scope = "docs/your-model.md", {}
    code = blocks(page, "python")
    (tmp_path / "net.py").write_text(code[: code.index("import wandb")], encoding="utf-8")
    (tmp_path / "mine.toml").write_text(blocks(page, "toml"), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    cut = code.index("import torch\n")
    exec(code[:cut], scope)
    for line in blocks(page, "sh").splitlines():
        assert invoke(*shlex.split(line)[1:]).exit_code == 0
    exec(code[cut:], scope)
    scope["Net"]().load_state_dict(torch.load("net.pt"))
    exported, x = torch.export.load("net.pt2").module(), scope["x"][:5]
    torch.testing.assert_close(exported(x), scope["model"](x))
    assert scope["report"].robust_accuracy > 0.5
    assert results(tmp_path / "runs/mine")["runs"][0]["robust_accuracy"] > 0.5


def test_from_an_idea_to_a_comparison(tmp_path, monkeypatch):
    page, code = "docs/your-idea.md", blocks("docs/your-idea.md", "python")
    cut = code.index("from torch import nn")
    (tmp_path / "idea.py").write_text(code[:cut], encoding="utf-8")
    (tmp_path / "study.toml").write_text(blocks(page, "toml"), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shown = invoke(*shlex.split(blocks(page, "sh"))[1:]).output
    runs = results(tmp_path / "runs/study")["runs"]
    assert len({(run["variant"], run["eps"], run["seed"]) for run in runs}) == len(runs) == 18
    assert shown.count("3 seeds") >= 6
    for run in runs:
        assert 0.3 < run["robust_accuracy"] <= run["attacks"]["borrowed_strokes"]["value"]
    exec(code[cut:], {})
    assert len(results(tmp_path / "runs/both")["runs"]) == 2


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            file = page.parent / (target or page.name)
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall("^#+ (.*)", file.read_text("utf-8").lower(), re.M)
                assert anchor in [heading.replace(" ", "-") for heading in headings]
