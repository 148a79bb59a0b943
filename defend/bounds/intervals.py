"""Interval bounds (Gowal et al. 2018): what a network can output on a whole box of inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defend.attacks.geometry import per_image
from defend.attacks.margins import as_logits, logit_of
from defend.backends.kernels import has_hooks, layers_of
from defend.errors import DefendError
from defend.models.layers import Normalize, Threshold

# No output of these falls when an input rises, so they map the box's corners to the new corners.
_MONOTONE = (
    *(nn.ReLU, nn.Sigmoid, nn.Tanh, Threshold, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.Flatten, nn.Identity, Normalize),
)
_DROPOUT = (nn.Dropout, nn.Dropout2d)
_BATCH_NORM = (nn.BatchNorm1d, nn.BatchNorm2d)


def _layers(model: nn.Module) -> list[nn.Module]:
    """The layers that decide the class; a final log-softmax keeps the order of the logits."""
    layers = [
        layer for layer in layers_of(model) if type(layer) not in _DROPOUT or has_hooks(layer)
    ]
    last = layers[-1]
    ends_in_softmax = type(last) is nn.LogSoftmax and last.dim in (1, -1) and not has_hooks(last)
    return layers[:-1] if ends_in_softmax else layers


def obstacle(model: nn.Module) -> str | None:
    """Why this model's outputs cannot be bounded, if they cannot."""
    layers = _layers(model)
    for layer in layers:
        # Exact types only: a subclass, or a hook, may compute anything.
        known = type(layer) in (nn.Linear, nn.Conv2d, *_MONOTONE, *_BATCH_NORM)
        if not known or has_hooks(layer) or not getattr(layer, "track_running_stats", True):
            return f"{type(layer).__name__} has no interval rule"
    return None if layers and type(layers[-1]) is nn.Linear else "the last layer is not nn.Linear"


def _propagate(layer: nn.Module, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(layer, _MONOTONE):
        return layer(low), layer(high)
    centre, radius = (high + low) / 2, (high - low) / 2
    if isinstance(layer, nn.Linear):
        centre, radius = layer(centre), F.linear(radius, layer.weight.abs())
    elif isinstance(layer, nn.Conv2d):
        weight = layer.weight.to(memory_format=torch.channels_last)
        centre = layer._conv_forward(centre, weight, layer.bias)
        radius = layer._conv_forward(radius, weight.abs(), None)
    else:
        assert isinstance(layer, _BATCH_NORM) and layer.running_var is not None
        others = [0, *range(2, centre.dim())]
        variance = layer.running_var
        if layer.training:
            variance = (centre - centre.mean(others, keepdim=True)).square().mean(others)
        gain = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
        centre, radius = layer(centre), radius * per_image(gain.abs(), radius[0])
    return centre - radius, centre + radius


def worst_logits(model: nn.Module, low: Tensor, high: Tensor, y: Tensor) -> Tensor:
    """An upper bound on z_k − z_y over the box [low, high], for each class k: (N, classes).

    Dropout is left out. In training mode, batch norm uses the statistics of the boxes' centres.
    """
    if reason := obstacle(model):
        raise DefendError(f"Interval bounds need an nn.Sequential of plain layers: {reason}.")
    *body, last = _layers(model)
    assert isinstance(last, nn.Linear)
    for layer in body:
        low, high = _propagate(layer, low, high)
    # Bounding the differences directly is tighter than bounding each logit.
    centre = as_logits(last((high + low) / 2))
    rows = as_logits(last.weight.T).T.contiguous()
    radius = ((high - low) / 2).to(rows.dtype)
    if len(rows) < len(y):  # fewer differences for each pair of classes than for each image
        spreads = F.linear(radius, (rows - rows[:, None]).abs().flatten(0, 1))
        spread = spreads.view(len(y), len(rows), -1)[torch.arange(len(y), device=y.device), y]
    else:
        spread = torch.bmm((rows - rows[y, None]).abs(), radius[..., None])[..., 0]
    return centre - logit_of(centre, y)[:, None] + spread
