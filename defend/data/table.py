"""CSV files with a label and the pixels or features of one example in each row."""

import csv
import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from defend.data import columns
from defend.data.arrays import check_size
from defend.data.reading import Array, Raw, Reading
from defend.errors import DefendError, require, unreadable

SUFFIXES = tuple(kind + packed for kind in (".csv", ".tsv", ".txt") for packed in ("", ".gz"))
Line = tuple[int, str]  # its number in the file, and its text
_OPENING_LINES = 100  # that the separator, the width and the header are worked out from
_SUMMARIES = ("total", "totals", "sum", "mean", "average")
_LONGEST_LINE = 1 << 26


def _cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                require(len(line) < _LONGEST_LINE, f"{path}, line {number}: over 64 MiB long.")
                if line.strip(' \t,;|"\n'):
                    yield number, line.rstrip("\n")
    except UnicodeDecodeError as error:
        raise DefendError(f"{path} is not text in UTF-8. Save it as CSV UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise unreadable(path, "a gzipped CSV file") from error


def _trimmed(line: str, separator: str) -> str:
    return line.rstrip(separator + " ").lstrip("# ")


def _header_and_start(lines: list[str], separator: str, width: int) -> tuple[list[str] | None, int]:
    """Titles are passed over; a header or a row of data that has the wrong length is not."""
    for i, line in enumerate(lines):
        cells = [cell.strip() for cell in _cells(line, separator)]
        words = [cell.lower() for cell in cells if not _is_number(cell)]
        names_label = len(cells) > 1 and not set(words).isdisjoint(columns.LABEL_NAMES)
        if len(cells) == width:
            if width > 3 and cells == [str(n) for n in range(width)]:  # pandas' own header
                return None, i + 1
            heads_numbers = bool(words) and cells[:-1] == [str(n) for n in range(width - 1)]
            is_header = len(words) > width / 2 or names_label or (width > 4 and heads_numbers)
            return (cells, i + 1) if is_header else (None, i)
        recurs = any(other.startswith(cells[0] + separator) for other in lines[i + 1 :])
        if names_label or recurs or not words:
            break
    return None, i


@dataclass(frozen=True)
class _Table:
    """A file's layout. Its rows are read a group at a time, so its text is never held whole."""

    path: Path
    separator: str
    width: int
    header: list[str] | None
    start: int  # how many lines come before the rows

    def groups(self) -> Iterator[list[Line]]:
        rows = islice(_lines(self.path), self.start, None)
        while group := list(islice(rows, max(1, (1 << 20) // self.width))):
            yield [(number, _trimmed(line, self.separator)) for number, line in group]

    def texts(self, wanted: list[int]) -> Array:
        """These columns of every row, once the row is known to be whole."""
        found = []
        for group in self.groups():
            for number, line in group:
                cells = _cells(line, self.separator)
                require(
                    len(cells) == self.width,
                    f"{self.path}, line {number}: {len(cells)} values where other rows have "
                    f"{self.width}. Is the file truncated, or a value missing?",
                )
                found.append([cells[i].strip().replace(",", ".") for i in wanted])
            check_size(self.path, (len(found), self.width))
        require(found, f"{self.path} is empty: it has no rows of numbers.")
        return np.array(found)

    def _numbers(self, rows: list[Line], wanted: list[int]) -> Array:
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        mark = self.separator
        text = (line.replace(",", ".") if mark == ";" else line for _, line in rows)
        try:
            return np.loadtxt(text, np.float32, None, mark, usecols=wanted, ndmin=2, quotechar='"')
        except ValueError as error:
            for number, line in rows:
                cells = _cells(line, mark)
                for i in wanted:
                    require(
                        _is_number(cells[i]) and (mark == ";" or "," not in cells[i]),
                        f"{self.path}, line {number}, column {i + 1}: {cells[i].strip()!r} is not "
                        "a plain number.",
                    )
            raise DefendError(f"{self.path}: {error}") from error

    def values(self, wanted: list[int], count: int) -> Array:
        values, done = np.empty((count, len(wanted)), np.float32), 0
        for group in self.groups():
            values[done : done + len(group)] = self._numbers(group, wanted)
            done += len(group)
        return values


def _opened(path: Path) -> _Table:
    lines = [line for _, line in islice(_lines(path), _OPENING_LINES)]
    if not lines or lines[0].lstrip().startswith("<") or "\0" in lines[0]:
        raise unreadable(path, "a CSV file")
    middle = lines[len(lines) // 2].strip()
    separator = next((mark for mark in ";\t|," if mark in middle), " ")
    lines = [_trimmed(line, separator) for line in lines]
    width = len(_cells(lines[len(lines) // 2], separator))
    require(width >= 2, f"{path} needs a label and at least one value in each row.")
    return _Table(path, separator, width, *_header_and_start(lines, separator, width))


def column_names(path: Path, reading: Reading) -> tuple[str, ...] | None:
    """Those of the features, without reading the rows."""
    if (header := _opened(path).header) is None:
        return None
    label = columns.named_label(path, header, reading.label)
    return tuple(header[i] for i in columns.features(path, header, label, reading))


def read(path: Path, reading: Reading) -> Raw:
    table = _opened(path)
    if table.header is None:
        ends = table.texts(columns.end_columns(table.width))
        first = columns.label_is_first(path, ends, reading.label)
        labels, header = ends[:, 0 if first else -1], {}
        wanted = list(range(first, table.width - 1 + first))
    else:
        label = columns.named_label(path, table.header, reading.label)
        labels = table.texts([label])[:, 0]
        wanted = columns.features(path, table.header, label, reading)
        header = {"label": table.header[label], "columns": tuple(table.header[i] for i in wanted)}
    require(wanted, f"{path} has no column of features.")
    require(
        labels[-1].lower() not in _SUMMARIES or labels[-1] in labels[:-1],
        f"{path} ends in a row called {labels[-1]}, which is not an example. Remove it.",
    )
    blank = labels == ""
    require(not blank.any(), f"{path}, example {blank.argmax() + 1}: the label is missing.")
    return Raw(table.values(wanted, len(labels)), labels, header)
