"""Models from the user's code (`module:factory`, `file.py:factory`) and from timm."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from defend.errors import DefendError, require, unknown

TIMM = "timm:"


def is_factory(name: str) -> bool:
    """Whether `name` asks for code to be run. A Windows path does not."""
    place, _, attribute = name.rpartition(":")
    return bool(place) and not name.startswith(TIMM) and attribute.isidentifier()


def absolute(name: str) -> str:
    """A file's factory under a name that means the same in any working folder."""
    place, _, attribute = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{attribute}" if place.endswith(".py") else name


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DefendError(f"{what} failed: {type(error).__name__}: {error}") from error


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def module_of(name: str) -> ModuleType:
    """Import a factory's module as a script would: its neighbours can be imported too."""
    place = absolute(name).rpartition(":")[0]
    if not place.endswith(".py"):
        _search_in(Path.cwd())
        with _users_code(f"Importing {place}"):
            return importlib.import_module(place)
    require(Path(place).is_file(), f"There is no file {place}.")
    key = place.replace(".", "_")
    if key not in sys.modules:
        _search_in(Path(place).parent)
        spec = importlib.util.spec_from_file_location(key, place)
        assert spec is not None and spec.loader is not None
        sys.modules[key] = importlib.util.module_from_spec(spec)
        with _users_code(f"Running {place}"):
            spec.loader.exec_module(sys.modules[key])
    return sys.modules[key]


def from_factory(name: str, options: dict[str, Any]) -> nn.Module:
    module, attribute = module_of(name), name.rpartition(":")[2]
    if not hasattr(module, attribute):
        raise unknown("factory", attribute, (n for n in dir(module) if not n.startswith("_")))
    factory: Callable[..., Any] = getattr(module, attribute)
    require(not isinstance(factory, nn.Module), f"{name} is a model. Name a class or function.")
    with _users_code(f"Calling {name}"):
        model = factory(**options)
    require(isinstance(model, nn.Module), f"{name} gave {type(model).__name__}, not an nn.Module.")
    return model  # type: ignore[no-any-return]


def _timm(name: str) -> tuple[Any, str]:
    """The library and a name from its own registry, which a file cannot point elsewhere."""
    require(importlib.util.find_spec("timm"), f"{name} needs timm: pip install 'defend[timm]'.")
    timm, name = importlib.import_module("timm"), name.removeprefix(TIMM)
    known = [*timm.list_models(), *timm.list_pretrained()]
    if name not in known:
        raise unknown("timm model", name, known)
    return timm, name


def timm_facts(name: str) -> dict[str, Any]:
    """The input shape, normalisation and classes that a timm model was published with."""
    timm, name = _timm(name)
    config = timm.get_pretrained_cfg(name)
    return {
        "shape": config.input_size,
        "classes": config.num_classes,
        "mean": config.mean,
        "std": config.std,
    }


def from_timm(name: str, shape: tuple[int, ...], classes: int, *, pretrained: bool) -> nn.Module:
    timm, name = _timm(name)
    sized = len(shape) == 3 and shape[0] <= 3 and classes <= 100_000
    require(sized, f"timm models take images in up to 100,000 classes, not {shape} in {classes}.")
    with _users_code(f"Loading timm's {name}"):
        return timm.create_model(name, pretrained, in_chans=shape[0], num_classes=classes)  # type: ignore[no-any-return]
