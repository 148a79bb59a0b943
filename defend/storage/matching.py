"""Fitting weights to a built-in architecture, whatever their file calls the layers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from defend.errors import require

Signature = tuple[tuple[str, tuple[int, ...]], ...]
# A counter that files may lack, and the fixed values of `Normalize`.
_OPTIONAL = ("num_batches_tracked", "mean", "std")


def _layers(weights: Mapping[str, Tensor]) -> dict[Signature, list[str]]:
    """The names of the layers, in order, under the names and shapes of their tensors."""
    tensors, layers = defaultdict(list), defaultdict(list)
    for name, tensor in weights.items():
        layer, _, part = name.rpartition(".")
        if part not in _OPTIONAL:
            tensors[layer].append((part, tuple(tensor.shape)))
    for layer, parts in tensors.items():
        layers[tuple(sorted(parts))].append(layer)
    return layers


def _by_number(names: list[str], path: Path) -> list[str]:
    """A safetensors file keeps no order, so layers of one shape must be numbered."""
    require(
        len({re.sub(r"\d+", "", name) for name in names}) == 1,
        f"In {path}, the layers {' and '.join(names)} have one shape, and nothing shows their "
        "order. Number them, or save the weights with torch.save, which keeps it.",
    )
    return sorted(names, key=lambda name: [*map(int, re.findall(r"\d+", name))])


def matched(
    weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], path: Path
) -> Mapping[str, Tensor]:
    """`weights` under the `wanted` names if the layers' shapes agree; otherwise as they are."""
    theirs, ours = _layers(weights), _layers(wanted)
    agree = {s: len(names) for s, names in theirs.items()} == {s: len(n) for s, n in ours.items()}
    extra = any(name.rpartition(".")[2] in _OPTIONAL[1:] for name in weights)
    if weights.keys() == wanted.keys() or extra or not agree:
        return weights
    found = dict(wanted)
    for signature, names in theirs.items():
        ordered = _by_number(names, path) if path.suffix == ".safetensors" else names
        for given, own in zip(ordered, ours[signature], strict=True):
            found |= {
                f"{own}.{part}": weights[f"{given}.{part}".lstrip(".")] for part, _ in signature
            }
    return found
