"""Weights as other programs save them. Opening a file never runs code."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from defend.errors import DefendError, require, unreadable
from defend.storage.files import read_tensors

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to each name


def _unpickled(path: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any part of the unpickler
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise DefendError(
                f"{path} holds Python objects, and opening those could run code. "
                "Save only the weights: torch.save(model.state_dict(), path)."
            ) from error
        raise unreadable(path, "a file of weights") from error


def read_weights(path: Path) -> dict[str, Tensor]:
    """A safetensors file or a state dict, bare or nested."""
    if path.suffix == ".safetensors":
        return read_tensors(path)
    content = _unpickled(path)
    if isinstance(content, Mapping):
        content = next((content[n] for n in _NESTS if isinstance(content.get(n), Mapping)), content)
    require(
        isinstance(content, Mapping) and all(isinstance(t, Tensor) for t in content.values()),
        f"{path} holds no state dict, bare or under one of the keys {', '.join(_NESTS)}.",
    )
    return dict(content)


def _bare(name: str) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


def put(
    model: nn.Module, weights: Mapping[str, Tensor], path: Path, *, assign: bool = False
) -> None:
    """Load every weight into `model`, or name the first that does not fit."""
    wanted = model.state_dict()
    if weights.keys() != wanted.keys():
        names = {_bare(name): name for name in wanted}
        weights = {names.get(_bare(name), name): tensor for name, tensor in weights.items()}
    problems = [
        *(f"it lacks {n}" for n in wanted if n not in weights and "num_batches_tracked" not in n),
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
