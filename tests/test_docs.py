"""Every example in the docs runs as a reader would paste it, and no generated page has drifted.

A page's blocks share a folder and nothing else. A block that starts with a file's name is saved
under it. To keep this quick, the data is small and training stops after a few steps.
"""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from commands import invoke
from PIL import Image

from defend.data import sources
from defend.data.held import Held
from defend.data.reading import Reading
from defend.training import loop, watchdog

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These need an account, a cluster or an installation, and are run by
# test_online.py, test_tracking.py, test_distributed.py and CI.
ELSEWHERE = ("defend dashboard", "wandb sweep", "torchrun", "make ", "pip install", "pytest")


def blocks(page):
    return re.findall(r"```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.fixture
def reader(tmp_path, monkeypatch, brief, unlogged, train_set, forty):
    """An empty folder, in which named data is small and a timm model is too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(watchdog, "_PROBED", 4)
    monkeypatch.setattr(
        loop._Loop, "_between_steps", lambda self, step, _: setattr(self, "stopped", step.step > 2)
    )
    small = {"train": tuple(t[:1000] for t in train_set), "test": tuple(t[::10] for t in forty)}
    read = sources.read_data
    monkeypatch.setenv("DEFEND_DATA", str(tmp_path / "data"))
    for name in ("MNIST", "FashionMNIST"):
        shutil.copytree(ROOT / "defend/data/mnist-sample", tmp_path / "data" / name / "raw")

    def read_small(name, split, *rest, **named):
        if not name.endswith(("mnist", "mnist-sample")):
            return read(name, split, *rest, **named)
        return Held(*small[split]), Reading()

    for module in [m for name, m in sys.modules.items() if name.startswith("defend.")]:
        if vars(module).get("read_data") is read:
            monkeypatch.setattr(module, "read_data", read_small)
    create = timm.create_model

    def create_small(*_, **options):
        torch.manual_seed(0)
        return create("test_resnet", **options | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", create_small)
    yield
    for name in ("net", "idea", "digits"):
        sys.modules.pop(name, None)


def bring(line, forty):
    """The files that an example says are the reader's own."""
    pixels, labels = (255 * forty[0][:, 0]).byte().numpy(), forty[1].numpy()
    for name in {"digit.png", "cat.png"} & {*line}:
        Image.fromarray(pixels[0]).save(name)
    if "photos" in line:
        Path("photos/7").mkdir(parents=True)
        Image.fromarray(pixels[0]).save("photos/7/a.png")
    if "best.pt" in line:
        torch.save(runpy.run_path("net.py")["Net"](32).state_dict(), "best.pt")
        np.savetxt("test.csv", np.c_[labels, pixels.reshape(40, -1)], "%d", ",")


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_every_example_runs(page, reader, forty):
    for language, text in blocks(page):
        if saved := re.match(r"# (\w+\.(py|toml))\n", text):
            Path(saved[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, page.name, "exec"), {"__name__": "__main__"})
        elif language == "sh":
            for line in text.splitlines():
                if not line.startswith(ELSEWHERE):
                    program, *arguments = shlex.split(line, comments=True)
                    bring(arguments, forty)
                    assert (program, invoke(*arguments).exit_code) == ("defend", 0), line
        else:
            assert language == "latex", "Say what this block is, so that it is run."


def test_generated_pages_are_current():
    for page, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "Run python docs/generate.py"


def test_links_lead_somewhere():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            file = page.parent / (target or page.name)
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall("^#+ (.*)", file.read_text("utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"
