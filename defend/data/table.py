"""CSV files with a label and the pixels or features of one example in each row."""

import csv
from pathlib import Path

import numpy as np

from defend.data.arrays import MOST_VALUES, Array, Raw
from defend.errors import DefendError, require, unreadable

_LABEL_NAMES = ("label", "labels", "class", "target", "digit", "category", "y")
_INDEX_NAMES = ("", "id", "index", "unnamed: 0")
Line = tuple[int, str]  # its number in the file, and its text


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _lines(path: Path) -> tuple[list[Line], str]:
    """The lines that are not blank, and the separator."""
    require(path.stat().st_size <= 4 * MOST_VALUES, f"{path} is over the limit of 4 GiB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DefendError(f"{path} is not text in UTF-8. Save it as CSV UTF-8.") from error
    if text.lstrip()[:1] in ("", "<") or "\0" in text:
        raise unreadable(path, "a CSV file")
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;|"')]
    require(lines, f"{path} is empty.")
    middle = lines[len(lines) // 2][1].strip()
    separator = next((mark for mark in ";\t|," if mark in middle), " ")
    return [(n, line.rstrip(separator + " ").lstrip("# ")) for n, line in lines], separator


def _header_and_rows(
    lines: list[Line], separator: str, width: int
) -> tuple[list[str] | None, list[Line]]:
    """Titles are passed over; a header or a row of data that has the wrong length is not."""
    for i, (_, line) in enumerate(lines):
        cells = _cells(line, separator)
        words = [cell.lower() for cell in cells if not _is_number(cell)]
        names_label = len(cells) > 1 and not set(words).isdisjoint(_LABEL_NAMES)
        if len(cells) == width:
            if width > 3 and cells == [str(n) for n in range(width)]:  # pandas' own header
                return None, lines[i + 1 :]
            is_header = len(words) > width / 2 or names_label
            return (cells, lines[i + 1 :]) if is_header else (None, lines[i:])
        recurs = any(other.startswith(cells[0] + separator) for _, other in lines[i + 1 :])
        if names_label or recurs or not words:
            break
    return None, lines[i:]


def _columns(path: Path, header: list[str] | None, width: int) -> tuple[int, list[int]]:
    """The label's column and the inputs' columns."""
    if header is None:
        return 0, list(range(1, width))
    names = [name.lower() for name in header]
    label = next((names.index(name) for name in _LABEL_NAMES if name in names), None)
    if label is None:
        raise DefendError(
            f"{path} has a header ({', '.join(header[:3])}, ...) but no label column. "
            f"Name it one of: {', '.join(_LABEL_NAMES)}."
        )
    return label, [i for i in range(width) if i != label and (i or names[0] not in _INDEX_NAMES)]


def _values(path: Path, rows: list[Line], separator: str, columns: list[int]) -> Array:
    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    text = (line.replace(",", ".") if separator == ";" else line for _, line in rows)
    try:
        return np.loadtxt(
            text, np.float32, None, separator, usecols=columns, ndmin=2, quotechar='"'
        )
    except ValueError as error:
        for number, line in rows:
            cells = _cells(line, separator)
            for i in columns:
                require(
                    _is_number(cells[i]) and (separator == ";" or "," not in cells[i]),
                    f"{path}, line {number}, column {i + 1}: {cells[i]!r} is not a plain number.",
                )
        raise DefendError(f"{path}: {error}") from error


def read(path: Path) -> Raw:
    """Without a header the label comes first. Titles above the table are skipped."""
    lines, separator = _lines(path)
    width = len(_cells(lines[len(lines) // 2][1], separator))
    require(width >= 2, f"{path} needs a label and at least one value in each row.")
    header, rows = _header_and_rows(lines, separator, width)
    require(rows, f"{path} is empty: it has no rows of numbers.")
    label, columns = _columns(path, header, width)
    names = []
    for number, line in rows:
        cells = _cells(line, separator) if '"' in line else line.split(separator)
        require(
            len(cells) == width,
            f"{path}, line {number}: {len(cells)} values where other rows have {width}. "
            "Is the file truncated, or a value missing?",
        )
        names.append(cells[label].strip().replace(",", "."))
        require(names[-1], f"{path}, line {number}: the label is missing.")
    return _values(path, rows, separator, columns), np.array(names)
