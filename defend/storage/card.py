"""What travels with a model, so that it is used as it was trained."""

from dataclasses import asdict, dataclass, field

import pydantic
from torch import nn

from defend.data.reading import Reading
from defend.models.blueprint import Blueprint
from defend.targets.defaults import note
from defend.threats.box import UNIT, Bounds, Box
from defend.threats.budgets import Budget, as_threat


@dataclass(frozen=True)
class Card:
    """The header of a checkpoint. All but `model` are the defaults for evaluating it."""

    model: Blueprint
    data: str | None = None
    eps: Budget = None
    bounds: Bounds = UNIT
    classes: tuple[int, ...] | None = None  # the data's classes that it tells apart, if not all
    held_out: bool = False  # it was trained on `data`, but for a fifth that is the test set
    unseen: str | None = None  # the fingerprints of that fifth
    fifth_sha256: str | None = None  # or its digest, which is all that format 1 kept
    reading: Reading = field(default_factory=Reading)

    def __post_init__(self) -> None:
        vars(self)["bounds"] = Box.of(self.bounds).spec
        vars(self)["eps"] = None if self.eps is None else as_threat(self.eps).spec

    def attach(self, model: nn.Module) -> None:
        """As plain values, so that the model can still be copied and pickled."""
        vars(model)["training_card"] = asdict(self)
        note(model, self.eps, self.bounds, rescaled=self.reading.pixels is not False)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """One for each of the model's outputs, if they are not simply 0, 1, 2 and so on."""
        names = self.reading.class_names
        if self.classes is None:
            return names
        return tuple(names[i] if names else str(i) for i in self.classes)


CARD = pydantic.TypeAdapter(Card)


def card_on(model: object) -> Card | None:
    """The card of a model from `defend.load`, also inside a wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = next(filter(None, (vars(module).get("training_card") for module in modules)), None)
    return found and CARD.validate_python(found)
