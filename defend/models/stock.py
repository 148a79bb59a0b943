"""An `nn.Sequential` of stock layers as plain values, so that a checkpoint can rebuild it."""

import inspect
from typing import Any

from torch import nn

from defend.backends.modules import has_hooks
from defend.errors import look_up
from defend.models.layers import Contrast, Maxout, Normalize, Threshold

NAME = "sequential"
_HOMES = (
    "activation",
    "batchnorm",
    "conv",
    "dropout",
    "flatten",
    "linear",
    "normalization",
    "padding",
    "pooling",
)
_LAYERS: dict[str, type[nn.Module]] = {
    name: kind
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and kind.__module__.removeprefix("torch.nn.modules.") in _HOMES
    if "Lazy" not in name
} | {kind.__name__: kind for kind in (Contrast, Maxout, Normalize, Threshold)}


def _arguments(layer: nn.Module) -> dict[str, Any]:
    """Stock layers keep their arguments under the same names. Weights are loaded afterwards."""
    if isinstance(layer, Normalize):
        return {"mean": layer.mean.tolist(), "std": layer.std.tolist()}
    names = inspect.signature(type(layer)).parameters.keys() - {"device", "dtype"}
    found = {name: getattr(layer, name) for name in sorted(names) if hasattr(layer, name)}
    return found | ({"bias": found["bias"] is not None} if "bias" in found else {})


def described(model: nn.Module) -> dict[str, Any] | None:
    """None if the model has code of its own."""
    if has_hooks(model):
        return None
    if type(model) is nn.Sequential:
        layers = {name: described(layer) for name, layer in model.named_children()}
        return {"layers": layers} if all(layers.values()) and len(layers) == len(model) else None
    if _LAYERS.get(type(model).__name__) is not type(model):
        return None
    return {"kind": type(model).__name__, "arguments": _arguments(model)}


def rebuilt(
    layers: dict[str, Any] | None = None, kind: str = "", arguments: dict[str, Any] | None = None
) -> nn.Module:
    if layers is None:
        given = {k: tuple(v) if isinstance(v, list) else v for k, v in (arguments or {}).items()}
        return look_up("layer", kind, _LAYERS)(**given)
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, rebuilt(**layer))
    return model
