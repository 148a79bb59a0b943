"""A trained model's data: read as its training data was, and never what it was trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from defend.data import splits
from defend.data.examples import Data, examples
from defend.data.held import Batch, Held
from defend.data.reading import Channels, Reading
from defend.data.shapes import reshaped
from defend.data.sources import data_name, has_split, read_data
from defend.data.tensors import check_classes
from defend.errors import DefendError, require
from defend.models.blueprint import Blueprint
from defend.models.shapes import Shape
from defend.storage.card import Card, card_on
from defend.targets.adapter import probe
from defend.targets.shapes import shape_for
from defend.threats.box import UNIT, Bounds, Box

Loader = Callable[..., tuple[Held, Reading]]
_HELD_OUT = 5  # one example in this many is the test set of data that has none


@dataclass(frozen=True)
class ReadingChoice:
    """The settings that decide how an ambiguous file is read."""

    label: str | None = None
    """A CSV file's label column: its name, `first` or `last`. By default the file tells."""
    channels: Channels | None = None
    """Whether colour data lists one whole channel `first`, or each pixel's channels `last`."""
    class_names: tuple[str, ...] | None = None
    """The classes, in the order of the model's outputs."""

    def over(self, reading: Reading) -> Reading:
        chosen = {name: getattr(self, name) for name in ("label", "channels", "class_names")}
        require(self.channels in (None, "first", "last"), "channels is first or last.")
        names = self.class_names or ()
        require(len(set(names)) == len(names), "class_names must list different names.")
        return replace(reading, **{name: value for name, value in chosen.items() if value})


def read(
    name: str, split: str, card: Card, shape: Shape | None, load: Loader = read_data
) -> tuple[Held, Reading]:
    """All of one split, with the card's classes and inside its bounds."""
    data, reading = load(name, split, shape, Box.of(card.bounds).pair, card.reading)
    try:
        for x in data.chunks():
            Box.of(card.bounds).check(x)
    except DefendError as error:
        raise DefendError(f"{name}: {error}") from error
    if card.classes:
        rows, y = (data.labels[:, None] == data.labels.new_tensor(card.classes)).nonzero().unbind(1)
        whole = len(y) and (split == "test" or len(y.unique()) == len(card.classes))
        require(whole, f"{name} lacks a class of {card.classes}.")
        data = replace(data.part(rows), labels=y)
    return data, reading


def fifth(data: Held, name: str) -> Tensor:
    """The rows that are held out of data that has no test split."""
    require(len(data) >= _HELD_OUT, f"{name} has {len(data)} examples, too few to test on a fifth.")
    return splits.order(len(data))[: len(data) // _HELD_OUT]


def unseen_rows(data: Held, card: Card) -> Tensor | None:
    """If `data` comes from the file that the model learnt from, the rows that it never saw.

    That file is known by its content, so it may have been moved, sorted, cut or added to.
    """
    if card.unseen is None:
        return None
    rows, whole = splits.recognised(data, card.unseen), _HELD_OUT * splits.count_of(card.unseen)
    return rows if 2 * _HELD_OUT * len(rows) >= min(len(data), whole) else None


def check_unseen(model: object, data: Data) -> None:
    """Refuse to measure a loaded model on the whole of the file that it was trained on."""
    card = card_on(model)
    if card and card.unseen and isinstance(held := examples(data).source, Held):
        rows = unseen_rows(held, card)
        require(
            rows is None or len(rows) == len(held),
            "This data includes examples that the model was trained on. Read only those that "
            "were held out, with defend.load_data(path, 'test', model=model).",
        )


def _rows_to_test(data: Held, name: str, card: Card) -> Tensor | None:
    rows = unseen_rows(data, card)
    own = card.held_out and name == card.data and not has_split(name, "test")
    if card.fifth_sha256 and len(data) >= _HELD_OUT:
        same = data.part(fifth(data, name)).digest == card.fifth_sha256
        rows = fifth(data, name) if same else None
    elif own and card.unseen is None:
        rows = fifth(data, name)
    require(
        rows is not None or not own,
        f"The model was trained on {name}, which has changed so that the examples that were held "
        "out for testing cannot be found in it. Restore the file, or name other data to test on.",
    )
    return rows


def _read_whole(name: str, card: Card) -> tuple[Held, Reading]:
    split = "train" if card.held_out and not has_split(name, "test") else "test"
    return read(name, split, card, card.model.shape or None)


def fitted(model: nn.Module, data: Held, card: Card, name: str) -> Held:
    """`data` in the shape that the model takes, once its labels are known to be the model's."""
    shape = card.model.shape or shape_for(model, data.inputs(slice(2)))
    data = data.then(partial(reshaped, shape=shape))
    classes, names = probe(model, data.inputs(slice(2))).classes, card.class_names
    require(
        names is None or len(names) == classes,
        f"{name} names {len(names or ())} classes, but the model has {classes}, so it is unclear "
        "which output is which. List them all in the model's order, with class_names "
        "(data.class_names, --class-names).",
    )
    check_classes(data.labels, classes)
    return data


def test_sets(
    models: Sequence[tuple[nn.Module, Card]], name: str | None
) -> tuple[str, list[tuple[Held, Card]]]:
    """For each model the same examples of `name`, none of which any of them was trained on.

    `name` defaults to the first model's own test data. Each card comes back with what was read.
    """
    name = name or next((card.data for _, card in models if card.data), None)
    if name is None:
        raise DefendError("The model does not say what data it is for. Name some with --data.")
    found: dict[object, tuple[Held, Reading]] = {}
    sets, rows = [], None
    for model, card in models:
        key = card.model.shape, card.bounds, card.classes, card.reading, card.held_out
        data, reading = found[key] = found.get(key) or _read_whole(name, card)
        if (own := _rows_to_test(data, name, card)) is not None:
            rows = own if rows is None else rows[torch.isin(rows, own)]
        card = replace(card, reading=reading)
        sets.append((fitted(model, data, card, name), card))
    require(rows is None or len(rows), f"Each example of {name} was trained on by some model.")
    return name, [(data if rows is None else data.part(rows), card) for data, card in sets]


def load_data(
    source: str | Path,
    split: str = "train",
    *,
    shape: Shape | None = None,
    bounds: Bounds = UNIT,
    label: str | None = None,
    channels: Channels | None = None,
    class_names: Sequence[str] | None = None,
    model: nn.Module | None = None,
) -> Batch:
    """Read a data set's inputs and labels (N,), by name or from a path.

    Pixels from 0 to 255 are scaled to `bounds`. `shape` is that of one input of the model.
    `label`, `channels` and `class_names` decide how an ambiguous file is read.

    With a `model` from `defend.load`, the data is read as that model's training data was: in its
    shape and bounds, with its classes and columns. Its test split then holds nothing that the
    model was trained on.
    """
    name = data_name(source)
    choice = ReadingChoice(label, channels, tuple(class_names) if class_names else None)
    if model is None:
        return read_data(name, split, shape, Box.of(bounds).pair, choice.over(Reading()))[
            0
        ].tensors()
    card = card_on(model) or Card(Blueprint(""))
    require(card.model.name, "model= takes a model from defend.load, which knows its data.")
    card = replace(card, reading=choice.over(card.reading))
    if split == "test":
        return test_sets([(model, card)], name)[1][0][0].tensors()
    data, _ = read(name, split, card, card.model.shape or None)
    rows = _rows_to_test(data, name, card)
    return (data if rows is None else splits.without(data, rows)).tensors()
