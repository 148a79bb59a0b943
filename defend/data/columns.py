"""Which column of a table holds the label, and which hold the features."""

import re
from pathlib import Path

import numpy as np

from defend.data.arrays import square_image
from defend.data.labels import as_numbers
from defend.data.reading import Array, Reading
from defend.errors import DefendError, require, unknown

LABEL_NAMES = ("label", "labels", "class", "target", "digit", "category", "y")
_INDEX_NAME = re.compile(r"|id|idx|index|(image|row|sample)[ _]?id|unnamed: \d+")
_SETTING = "Set label (data.label, --label) to"
_MOST_LIKELY_CLASSES = 20
_CLEARLY_UNLIKE = 0.25


def _unlike(a: Array, b: Array) -> float:
    """How far apart two columns' distributions lie, from 0 to 1 (Kolmogorov and Smirnov)."""
    points = np.concatenate([a, b])
    below = [np.searchsorted(np.sort(column), points, "right") for column in (a, b)]
    return float(abs(below[0] - below[1]).max()) / len(a)


def end_columns(width: int) -> list[int]:
    """The first and the last, and in an image their neighbours in grey and in colour."""
    return [0, 1, 3, -4, -2, -1] if square_image(width - 1) else [0, -1]


def label_is_first(path: Path, ends: Array, setting: str | None) -> bool:
    """For a table with no header. `ends` holds the cells of its `end_columns`, as text."""
    if setting in ("first", "last"):
        return setting == "first"
    first, *inner, last = map(as_numbers, ends.T)
    if first is None or last is None:  # only labels can be words
        return first is None
    whole = [bool((column == column.round()).all()) for column in (first, last)]
    if not all(whole):
        return not whole[1]
    if len(pixels := [column for column in inner if column is not None]) == 4:
        # A pixel takes much the same values as the next one, and a label does not.
        lead = min(_unlike(first, p) for p in pixels[:2]) - min(
            _unlike(last, p) for p in pixels[2:]
        )
        if abs(lead) > _CLEARLY_UNLIKE:
            return lead > 0
    if len(np.unique(last)) > max(_MOST_LIKELY_CLASSES, 3 * len(np.unique(first))):
        return True
    raise DefendError(
        f"{path} has no header, and its first and last columns could both be the label. "
        f"{_SETTING} first or last."
    )


def named_label(path: Path, header: list[str], setting: str | None) -> int:
    names, wanted = [name.lower() for name in header], (setting or "").lower()
    if wanted and wanted in names:
        return names.index(wanted)
    usual = next((names.index(name) for name in LABEL_NAMES if name in names), None)
    if wanted in ("first", "last"):
        end = 0 if wanted == "first" else len(names) - 1
        require(
            usual in (None, end),
            f"The label is said to come {wanted} in {path}, but its header names another column "
            f"{header[usual or 0]!r}. {_SETTING} the name of the right one.",
        )
        return end
    if wanted and wanted not in LABEL_NAMES:
        raise unknown(f"label column in {path}:", wanted, names)
    if usual is None:
        raise DefendError(
            f"{path} has a header ({', '.join(header[:3])}, ...) but no label column. Name it "
            f"one of {', '.join(LABEL_NAMES)}. Or: {_SETTING.lower()} its name."
        )
    return usual


def features(path: Path, header: list[str], label: int, reading: Reading) -> list[int]:
    """The columns of the inputs, in the order in which the model learnt them if that is known."""
    names = [name.lower() for name in header]
    own = [i for i, name in enumerate(names) if i != label and not _INDEX_NAME.fullmatch(name)]
    if not own and not any(names[:label] + names[label + 1 :]):  # only the label has a name
        own = [i for i in range(len(names)) if i != label]
    wanted, places = [name.lower() for name in reading.columns or ()], {names[i]: i for i in own}
    if not wanted or wanted == [names[i] for i in own]:
        return own
    missing = [name for name in wanted if name not in places]
    if not missing and len(set(wanted)) == len(wanted):
        return [places[name] for name in wanted]
    # Pixels go by many names (pixel0, pixel1, 1x1), and always come in the same order.
    require(
        len(own) == len(wanted) and square_image(len(own)),
        f"{path} lacks the column {(missing or wanted)[0]!r}, which the training data had once.",
    )
    return own
