"""The examples in the docs run."""

import re
from pathlib import Path

import pytest

from defend.experiment.recipe import read_recipe

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/attacks.md", "docs/evaluation.md"]
)
def test_python_examples(page):
    exec(blocks(page, "python"), {})


def test_the_example_recipe(tmp_path):
    (tmp_path / "example.toml").write_text(blocks("docs/recipes.md", "toml"), encoding="utf-8")
    assert len(read_recipe(str(tmp_path / "example.toml")).jobs) == 6
