"""Only `threats/` knows which norm it is, and only `backends/` which device."""

import ast
import inspect
import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from commands import python

import defend
from defend.training.settings import Settings

PACKAGE = Path(defend.__file__).parent
NORM = r"\b(norm|L1|L2|Linf|Union|is_box)\b(?!\()|\b(ball|threat)\.name\b|['\"](l1|l2|linf)['\"]"
DEVICE = r"\.type\b|\bis_(cpu|cuda|mps)\b|torch\.(cuda|mps)|['\"](cpu|cuda|mps)['\"]"


def conditions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield node.test
        elif isinstance(node, ast.Match):
            yield node.subject
        elif isinstance(node, ast.comprehension):
            yield from node.ifs
        elif isinstance(node, ast.Compare):
            yield node


@pytest.mark.parametrize(("owner", "pattern"), [("threats", NORM), ("backends", DEVICE)])
def test_no_other_folder_branches_on_it(owner, pattern):
    found = {
        (file.parent.name, file.name, ast.unparse(test))
        for file in PACKAGE.rglob("*.py")
        for test in conditions(ast.parse(file.read_text(encoding="utf-8")))
        if re.search(pattern, ast.unparse(test))
    }
    assert {folder for folder, *_ in found} == {owner}, found


def test_fit_shows_every_setting_in_its_signature():
    shown = inspect.signature(defend.fit).parameters
    for field in fields(Settings):
        assert shown[field.name].default == field.default or field.name == "batch_size"


def test_a_clone_finds_what_ships_without_an_editable_install(tmp_path):
    for name in ("defend", "recipes", "checkpoints"):
        shutil.copytree(PACKAGE.parent / name, tmp_path / name)
    code = "from defend import catalog; print(catalog.checkpoints()['fast'], len(catalog.papers()))"
    path, papers = python("-S", "-c", code, cwd=tmp_path).stdout.split()
    assert Path(path).resolve().is_relative_to(tmp_path.resolve())
    assert int(papers) > 0
