"""All that is needed to build a model again."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from defend import plugins
from defend.errors import DefendError, look_up
from defend.models import factories, stock
from defend.models.architectures import ARCHITECTURES
from defend.models.layers import Normalize
from defend.models.shapes import Shape


@dataclass(frozen=True)
class Blueprint:
    """`name` is a built-in architecture, a factory or `timm:NAME`. An empty `shape` is unknown."""

    name: str
    shape: Shape = ()
    classes: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def build(self, *, pretrained: bool = False) -> nn.Module:
        """A model that takes raw pixels. Only timm has `pretrained` weights to give."""
        if plugins.is_plugin(self.name):
            model = factories.from_factory(self.name, self.options)
        elif self.name.startswith(plugins.TIMM):
            model = factories.from_timm(self.name, self.shape, self.classes, pretrained=pretrained)
        else:
            model = self._built_in()
        return self.normalised(model)

    def normalised(self, model: nn.Module) -> nn.Module:
        if not self.normalises:
            return model
        return nn.Sequential(Normalize(self.mean or 0.0, self.std or 1.0), model)

    @property
    def normalises(self) -> bool:
        return bool(self.mean or self.std)

    def _built_in(self) -> nn.Module:
        try:
            if self.name == stock.NAME:
                return stock.rebuilt(**self.options)
            build = look_up("model", self.name, ARCHITECTURES)
            return build(self.shape, self.classes, **self.options)
        except (RuntimeError, TypeError, IndexError) as error:
            cause = str(error).splitlines()[0]
            raise DefendError(
                f"Model {self.name!r} cannot be built for inputs of shape {self.shape}: {cause}"
            ) from error
