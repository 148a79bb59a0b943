"""Models from the user's code (`module:factory`, `file.py:factory`) and from timm."""

import importlib
import importlib.util
from typing import Any

from torch import nn

from defend.errors import require, unknown
from defend.plugins import TIMM, resolve, users_code


def from_factory(name: str, options: dict[str, Any]) -> nn.Module:
    factory = resolve(name, "factory")
    require(not isinstance(factory, nn.Module), f"{name} is a model. Name a class or function.")
    with users_code(f"Calling {name}"):
        model: nn.Module = factory(**options)
    require(isinstance(model, nn.Module), f"{name} gave {type(model).__name__}, not an nn.Module.")
    return model


def _timm(name: str) -> tuple[Any, str]:
    """The library and a name from its own registry, which a file cannot point elsewhere."""
    require(importlib.util.find_spec("timm"), f"{name} needs timm: pip install 'defend[timm]'.")
    timm, name = importlib.import_module("timm"), name.removeprefix(TIMM)
    known = [*timm.list_models(), *timm.list_pretrained()]
    if name not in known:
        raise unknown("timm model", name, known)
    return timm, name


def timm_config(name: str) -> Any:
    """The input size, preprocessing and classes that a timm model was published with."""
    timm, name = _timm(name)
    return timm.get_pretrained_cfg(name)


def from_timm(name: str, shape: tuple[int, ...], classes: int, *, pretrained: bool) -> nn.Module:
    require(
        classes,
        f"{name} was published without a classifier, so its outputs are features and not logits. "
        f"Train a classifier on it first, with model={name} in a recipe.",
    )
    timm, name = _timm(name)
    sized = len(shape) == 3 and shape[0] <= 3 and classes <= 100_000
    require(sized, f"timm models take images in up to 100,000 classes, not {shape} in {classes}.")
    with users_code(f"Loading timm's {name}"):
        return timm.create_model(name, pretrained, in_chans=shape[0], num_classes=classes)  # type: ignore[no-any-return]
