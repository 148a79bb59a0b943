"""The summary table for a paper, as CSV, Markdown and LaTeX. Users' names stay text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from defend.errors import printable
from defend.reporting import summary
from defend.reporting.methods import Method, rows_of
from defend.storage.files import Record

_TITLES = {summary.ACCURACIES["robust"]: "robust"}
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after a row's end, these would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "-": "-{}",
    "`": "{}`",
    "±": r"$\pm$",
    "∞": r"$\infty$",
    "ε": r"$\varepsilon$",
    "ß": "ß",
    **{
        char: f"$\\{unicodedata.name(char).split()[-1].lower().replace('lamda', 'lambda')}$"
        for char in "αβγδζηθικλμνξπρστυφχψω"
    },
}
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


def _latex_character(char: str) -> str:
    if char in _LATEX or char.isascii():
        return _LATEX.get(char, char)
    if ord(char) < 0x180 and _ACCENTED.fullmatch(unicodedata.normalize("NFD", char)):
        return char
    # XeLaTeX and LuaLaTeX take any character. pdfLaTeX would stop, so it gets the number.
    return rf"\ifdefined\Umathcode {char}\else [U+{ord(char):04X}]\fi{{}}"


def _latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub(r"-\{\}(?!-)", "-", escaped)  # only two in a row would become a dash


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", " ".join(text.split()))


def _csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text


def _lines(
    rows: Sequence[Method], runs: list[Record], text: Callable[[str], str]
) -> list[list[str]]:
    """Accuracies in percent. A column that no row has is left out."""
    every = summary.accuracy_columns(runs)
    columns = [c for c in every if any(summary.accuracy_of(method, c) for method in rows)]
    lines = [["method", "ε", "seeds", "n", *(f"{_TITLES.get(c, c)} (%)" for c in columns)]]
    for method in rows:
        figures = (summary.accuracy_of(method, column) for column in columns)
        shown = (
            summary.percent(*figure).replace("%", "") if figure else "n/a" for figure in figures
        )
        first = method.first
        lines.append(
            [method.name, summary.budget(first), str(len(method.runs)), str(first["n"]), *shown]
        )
    return [[*map(text, line)] for line in lines]


def _markdown(rows: Sequence[Method], runs: list[Record]) -> str:
    head, *body = _lines(rows, runs, _markdown_text)
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, rule, *body))


def _latex(rows: Sequence[Method], runs: list[Record]) -> str:
    """A page is narrow, so what all rows share is left to the caption, and given in a comment."""
    columns = list(zip(*_lines(rows, runs, _latex_text), strict=True))
    shared = [c for c in columns if c[0] in ("seeds", "n") and len(set(c[1:])) == 1]
    kept = [column for column in columns if column not in shared]
    head, *body = (" & ".join(line) + r" \\" for line in zip(*kept, strict=True))
    lines = [
        r"% Needs \usepackage{booktabs}. Accuracy in percent: the mean and standard deviation",
        "% over seeds, on n images. " + " ".join(f"{c[0]} = {c[1]}." for c in shared),
        rf"\begin{{tabular}}{{l{'r' * (len(kept) - 1)}}}",
        *(r"\toprule", head.replace(r" (\%)", ""), r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _figures(method: Method, runs: list[Record]) -> Iterator[tuple[str, object]]:
    def both(name: str, found: tuple[float, float | None] | None) -> Iterator[tuple[str, object]]:
        values = (value and round(value, 12) for value in found or (None, None))
        yield from zip((f"{name}_mean", f"{name}_sd"), values, strict=True)

    keys = {title: key for key, title in summary.ACCURACIES.items()}
    for column in summary.accuracy_columns(runs):
        yield from both(keys.get(column, column), summary.accuracy_of(method, column))
    for norm in summary.norms_of(runs):
        for key in ("median", "rho"):
            yield from both(f"deepfool_{norm}_{key}", summary.distance_of(method, norm, key))
    yield from both(
        "train_seconds", summary.over_seeds(method, lambda run: run.get("train_seconds"))
    )


def _csv(rows: Sequence[Method], runs: list[Record]) -> str:
    """Accuracies are shares of 1. Each key of a grid has its own column."""
    varied = dict.fromkeys(key for run in runs for key in run.get("grid", ()))
    lines = [
        {"method": method.name, "variant": method.first.get("variant", method.name)}
        | {key: method.first.get("grid", {}).get(key) for key in varied}
        | {"eps": summary.budget(method.first), "seeds": len(method.runs), "n": method.first["n"]}
        | dict(_figures(method, runs))
        for method in rows
    ]
    cells = [list(lines[0]), *(line.values() for line in lines)]
    csv.writer(content := io.StringIO()).writerows(
        [_csv_text(cell) if isinstance(cell, str) else cell for cell in line] for line in cells
    )
    return content.getvalue()


FILES = {"tables/summary.csv": _csv, "tables/summary.md": _markdown, "tables/summary.tex": _latex}


def files_of(results: Record) -> dict[str, str]:
    results = printable(results)
    rows = rows_of(results)
    return {name: table(rows, results["runs"]) for name, table in FILES.items() if rows}
