"""Weights as other programs save them. Opening a file never runs code."""

import argparse
import datetime
import pathlib
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from defend.errors import DefendError, require, unreadable
from defend.storage.tensors import read_tensors

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to each name
_ARCHIVES = {
    "constants.pkl": "a TorchScript archive",
    "archive_format": "a program saved by torch.export",
}
_SAVE = "Save only the weights: torch.save(model.state_dict(), path)."


def _plain_data() -> Iterator[Any]:
    """What trainers keep beside their weights: scores, arguments, paths and dates."""
    yield from (argparse.Namespace, SimpleNamespace, np.dtype, np.ndarray)
    yield from (datetime.datetime, datetime.date, datetime.timedelta)
    yield from {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
    for rebuild in (np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0]):
        for package in ("core", "_core"):  # NumPy 1 and 2
            yield rebuild, f"numpy.{package}.multiarray.{rebuild.__name__}"  # type: ignore[union-attr]
    for name in ("PosixPath", "WindowsPath", "_local.PosixPath", "_local.WindowsPath"):
        yield pathlib.PurePath, f"pathlib.{name}"


def _unpickled(path: Path) -> Any:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals([*_plain_data()]),
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any part of the unpickler
        for member in zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else ():
            if kind := _ARCHIVES.get(member.rpartition("/")[2]):
                raise DefendError(f"{path} is {kind}, which holds code. {_SAVE}") from error
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise DefendError(
                f"{path} holds Python objects, and opening those could run code. {_SAVE}"
            ) from error
        raise unreadable(path, "a file of weights") from error


def _tensors(content: Any) -> dict[str, Tensor]:
    items = content.items() if isinstance(content, Mapping) else ()
    return {str(name): value for name, value in items if isinstance(value, Tensor)}


def read_weights(path: Path) -> dict[str, Tensor]:
    """A safetensors file or a state dict, bare or nested."""
    if path.suffix == ".safetensors":
        return read_tensors(path)
    content = _unpickled(path)
    inner = content.items() if isinstance(content, Mapping) else ()
    nests = {key: found for key, value in inner if (found := _tensors(value))}
    if usual := next((key for key in _NESTS if key in nests), None):
        return nests[usual]
    require(
        len(nests) < 2,
        f"{path} holds several state dicts: {', '.join(map(str, nests))}. {_SAVE}",
    )
    found = next(iter(nests.values()), _tensors(content))
    require(found, f"{path} holds no state dict, bare or under a key such as {_NESTS[0]}.")
    return found


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _is_needed(name: str) -> bool:
    return not name.endswith("num_batches_tracked")


def _renamed(weights: Mapping[str, Tensor], wanted: list[str], path: Path) -> dict[str, Tensor]:
    """The weights under the model's names, where a trainer put a prefix before each of them."""
    given, names = {_bare(n): t for n, t in weights.items()}, {_bare(n): n for n in wanted}
    needed = [*filter(_is_needed, names)]
    starts = [
        n.removesuffix(first) for first in needed[:1] for n in given if n.endswith(f".{first}")
    ]
    prefixes = [p for p in ["", *starts] if all(p + name in given for name in needed)]
    require(
        len(prefixes) < 2 or not prefixes[0],
        f"{path} holds the model's weights several times, under {' and '.join(prefixes)} {_SAVE}",
    )
    prefix = next(iter(prefixes), "")
    inside = {n.removeprefix(prefix): t for n, t in given.items() if n.startswith(prefix)}
    outside = [n for n, t in given.items() if not n.startswith(prefix) and t.dim() > 1]
    require(
        not outside,
        f"{path} holds the model under {prefix} but also other layers, such as "
        f"{next(iter(outside), '')}. Name the factory of the whole model.",
    )
    return {names.get(name, name): tensor for name, tensor in inside.items()}


def put(
    model: nn.Module, weights: Mapping[str, Tensor], path: Path, *, assign: bool = False
) -> None:
    """Load every weight into `model`, or name the first that does not fit."""
    wanted = model.state_dict()
    if weights.keys() != wanted.keys():
        weights = _renamed(weights, list(wanted), path)
    problems = [
        *(f"it lacks {name}" for name in wanted if name not in weights and _is_needed(name)),
        *(f"the model has no {name}" for name in weights if name not in wanted),
        *(
            f"{name} is {tuple(tensor.shape)} there and {tuple(wanted[name].shape)} in the model"
            for name, tensor in weights.items()
            if name in wanted and not nn.parameter.is_lazy(wanted[name])
            if tensor.shape != wanted[name].shape
        ),
    ]
    require(not problems, f"The weights in {path} do not fit the model: {'; '.join(problems[:3])}.")
    model.load_state_dict(weights, assign=assign)
