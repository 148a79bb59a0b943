"""Tables and figures by method, as a paper needs them."""

import base64
import csv
import io
import shutil
import statistics
import subprocess

import numpy as np
import pytest
import torch
from commands import results
from PIL import Image

import defend
from defend.reporting import summary, tables
from defend.reporting.figures import figures
from defend.reporting.methods import methods, ranking

AWKWARD = ["=1+1", r"[a_b] & 5% #1 $x^2$ \input{x} ~ <b>|* --", "é α 数 þ 🙂"]


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def awkward(finished):
    saved = results(finished[0])
    runs = [run | {"name": name} for run, name in zip(saved["runs"], AWKWARD, strict=True)]
    return tables.files_of(saved | {"runs": runs})


def test_a_row_is_the_mean_and_spread_over_seeds(finished):
    folder, runs = finished[0], results(finished[0])["runs"]
    plain, fgsm = table((folder / "tables/summary.csv").read_text(encoding="utf-8"))
    assert [(row["method"], row["seeds"]) for row in (plain, fgsm)] == [
        ("plain", "2"),
        ("fgsm", "1"),
    ]
    medians = [run["deepfool"]["l2"]["median"] for run in runs[:2]]
    assert float(plain["deepfool_l2_median_mean"]) == pytest.approx(statistics.mean(medians))
    assert float(plain["deepfool_l2_median_sd"]) == pytest.approx(statistics.stdev(medians))
    assert (float(fgsm["clean_mean"]), fgsm["clean_sd"]) == (
        runs[2]["audited"]["clean"]["value"],
        "",
    )
    clean = [100 * run["audited"]["clean"]["value"] for run in runs[:2]]
    for kind, sign in (("md", "±"), ("tex", r"$\pm$")):
        cell = f"{statistics.mean(clean):.2f} {sign} {statistics.stdev(clean):.2f}"
        assert cell in (folder / f"tables/summary.{kind}").read_text(encoding="utf-8")


def test_a_line_is_the_mean_over_seeds(finished):
    saved = results(finished[0])
    drawn = figures(saved)
    plain, _ = drawn["fgsm"].axes[0].lines
    seeds = [run["audited_fgsm"]["accuracy"] for run in saved["runs"][:2]]
    assert plain.get_ydata() == pytest.approx(np.mean(seeds, 0))
    assert len(drawn["seeds"].axes[0].lines) == 3
    assert not any(figure.axes[0].get_title("left") or figure.texts for figure in drawn.values())


def test_the_report_says_how_it_was_made(finished, recipe):
    page = (finished[0] / "report.html").read_text(encoding="utf-8")
    precision = results(finished[0])["runs"][0]["history"]["precision"]
    facts = ["Linear(in_features=784, out_features=16", "12,730 weights", "train.batch_size = 256"]
    facts += [f"defend train {recipe}", f"torch {torch.__version__}", " threads", f">{precision}<"]
    assert [fact for fact in facts if fact not in page] == []


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_precision_that_is_asked_for_is_used_and_recorded(cnn, digits, precision):
    seen = set()

    def objective(model, x, y, threat):
        hook = cnn[-1].register_forward_hook(lambda _, __, out: seen.add(out.dtype))
        with hook:
            return torch.nn.functional.cross_entropy(model(x), y)

    history = defend.fit(cnn, digits, objective, eps=0.1, epochs=1, precision=precision)
    assert (history.precision, seen) == (precision, {getattr(torch, precision)})
    with pytest.raises(defend.DefendError, match="only in float64"):
        defend.fit(cnn.double(), digits, precision=precision)


def test_a_method_is_ahead_only_if_each_seed_is():
    runs = [{"name": n, "threat": 0.3, "robust_accuracy": -i} for i, n in enumerate("aabc")]
    pairs = [(0, 2), (0, 3), (1, 3), (2, 3)]
    comparison = {"differences": [{"runs": pair, "significant": True} for pair in pairs]}
    rows = ranking(runs)
    assert [summary.beaten(comparison, rows, row) for row in rows] == ["3", "3", "none"]
    assert len(methods([runs[0], runs[1] | {"threat": 0.1}])) == 2


def test_examples_are_the_same_images_at_each_size(cnn, digits, brief):
    report = defend.evaluate(cnn, digits, 0.2, n=20, epsilons=[0.1, 0.2])
    run = report.results["runs"][0] | {"class_names": list("ABCDEFGHIJ")}
    rows = summary.example_rows(run)
    assert list(rows) == [("FGSM", 0), ("FGSM", 0.1), ("FGSM", 0.2), ("worst", 0.2)]
    pixels = np.array(
        [[Image.open(io.BytesIO(base64.b64decode(e["png"]))) for e in row] for row in rows.values()]
    )
    changes = np.abs(pixels / 255 - pixels[0] / 255).max((2, 3))
    assert changes[1:3] == pytest.approx(np.tile([[0.1], [0.2]], 5), abs=1 / 255)
    assert (changes[3] <= 0.2 + 1 / 255).all()
    axes = figures(report.results | {"runs": [run]})["examples"].axes[0]
    assert len(axes.images) == 2 * 4 * 5
    assert {"ABCDEFGHIJ"[e["label"]] for e in run["examples"]} <= {t.get_text() for t in axes.texts}


def test_names_stay_text_in_csv_and_markdown(awkward):
    names = [row["method"] for row in table(awkward["tables/summary.csv"])]
    assert names == [f"'{AWKWARD[0]}", *AWKWARD[1:]]
    from markdown_it import MarkdownIt  # which rich brings

    tokens = MarkdownIt().enable("table").parse(awkward["tables/summary.md"])
    cells = [[part.content for part in token.children] for token in tokens if token.children]
    assert all([name] in cells for name in AWKWARD)


@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs LaTeX")
def test_the_table_and_figures_compile_in_a_paper(awkward, finished, tmp_path):
    (tmp_path / "table.tex").write_text(awkward["tables/summary.tex"], encoding="utf-8")
    shutil.copytree(finished[0] / "figures", tmp_path / "figures")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\tiny\input{table}"
        r"\par\includegraphics{figures/worst-case}\par\includegraphics{figures/examples}"
        r"\end{document}"
    )
    for command in (["pdflatex", "-halt-on-error", "paper"], ["pdftotext", "paper.pdf"]):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout
    text = (tmp_path / "paper.txt").read_text(encoding="utf-8")
    for words in ("& 5% #1 $x", r"\input{x}", "[U+6570]", "under every attack", "perturbations"):
        assert words in text
    assert b"/Type3" not in (tmp_path / "figures/worst-case.pdf").read_bytes()
