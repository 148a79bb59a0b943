"""A study of 18 runs, followed from start to finish in Chromium.

Set DEFEND_SCREENSHOTS to a folder to keep pictures of each stage.
"""

import os
import shutil
from pathlib import Path

import pytest
from commands import invoke
from playwright.sync_api import expect, sync_playwright

from defend.commands import live

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
STUDY = """
description = "Three methods at two budgets."
seeds = [0, 1, 2]
model = { name = "mlp", hidden = [16] }
train = { epochs = 3, batch_size = 32, learning_rate = 0.01 }
evaluate.n = 8
grid."objective.eps" = [0.02, 0.1]
[variants]
noise.objective = "noise"
fgsm.objective = "goodfellow"
pgd.objective = { name = "pgd", steps = 2 }
"""
NAME = "a<b> & #1%"
pytestmark = [pytest.mark.skipif(not BROWSER, reason="needs Chromium"), pytest.mark.drawn]
expect.set_options(timeout=20_000)


@pytest.fixture
def pages():
    """At desktop and at phone width. Neither may raise an error or ask the network for anything."""
    with sync_playwright() as playwright:
        browser, faults = playwright.chromium.launch(executable_path=BROWSER, args=QUIET), []
        opened = [browser.new_page(viewport={"width": w, "height": 900}) for w in (1200, 375)]
        for page in opened:
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda r: r.url.startswith("http") and faults.append(r.url))
        yield opened
    assert not faults


def look(page, stage):
    width = page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if folder := os.environ.get("DEFEND_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{stage}-{width}.png", full_page=True)


def column(page, index):
    return [
        text.split("\n")[0]
        for text in page.locator(f"tbody tr > :nth-child({index})").all_inner_texts()
    ]


def explore(page):
    page.get_by_role("button", name="clean").click()
    clean = [float(text.rstrip("%")) for text in column(page, 5)]
    assert clean == sorted(clean, reverse=True) != sorted(clean)
    page.get_by_role("button", name="clean").click()
    assert [float(text.rstrip("%")) for text in column(page, 5)] == sorted(clean)
    page.get_by_role("button", name="method").click()
    assert column(page, 2)[:2] == ["fgsm-eps_0.02", "fgsm-eps_0.1"]
    page.get_by_label("Filter").fill("eps=0.1 finished")
    assert column(page, 2) == ["fgsm-eps_0.1", "noise-eps_0.1", "pgd-eps_0.1"]
    page.get_by_label("each seed").check()
    assert column(page, 2)[:4] == ["fgsm-eps_0.1", "seed 0", "seed 1", "seed 2"]
    page.get_by_label("pgd-eps_0.1, seed 1").check()
    page.get_by_label("each seed").uncheck()
    page.get_by_label("Filter").fill("")
    page.get_by_label("fgsm-eps_0.02").check()
    assert page.locator("figure").count() == 4
    assert page.locator("polyline").count() == 4 * 3  # with the row that was ticked while it ran
    look(page, "finished")


def test_a_study_is_followed_from_start_to_finish(
    pages, tiny, tmp_path, monkeypatch, brief, unlogged
):
    desktop, phone = pages
    (tmp_path / "study.toml").write_text(STUDY)
    invoke("runs", tmp_path)
    for page in pages:
        page.goto((tmp_path / "index.html").as_uri())
        expect(page.get_by_role("status")).to_contain_text("none yet")
    epochs, report = iter(range(1, 99)), desktop.context.browser.new_page()

    def after_epoch(self):
        self.update()
        if next(epochs) == 3 * 7 + 2:  # in the second seed of the third method
            report.goto((tmp_path / NAME / "report.html").as_uri())
            for page in (*pages, report):
                expect(page.get_by_role("status")).to_contain_text(f"{NAME} is running: 41% done")
                assert column(page, 3) == ["finished"] * 2 + ["running"] + ["waiting"] * 3
                page.get_by_label("noise-eps_0.1").check()
                look(page, "running")

    monkeypatch.setattr(live.Live, "update_if_cheap", after_epoch)
    invoke("train", tmp_path / "study.toml", f"data={tiny}", "--out", tmp_path / NAME)
    expect(report.get_by_role("heading", name="Verdict")).to_be_visible()
    for page in (desktop, phone):
        expect(page.get_by_role("status")).to_have_text("Experiments: 1 finished.")
        explore(page)
        page.get_by_role("link", name=NAME).first.click()
        expect(page.locator("table").first.locator("tbody tr")).to_have_count(6)
        look(page, "report")
        page.get_by_text("Each seed", exact=True).click()
        expect(page.locator("details tbody tr:visible")).to_have_count(18)
