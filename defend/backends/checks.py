"""Refuse inputs that would give a wrong result, before any long work."""

import math

import torch
from torch import Tensor, nn

from defend.backends.device import mode, placement
from defend.errors import DefendError, require


def check_inputs(x: Tensor, bounds: tuple[float, float] | None) -> None:
    require(isinstance(x, Tensor), f"Inputs must be a tensor, not {type(x).__name__}.")
    require(x.dim() >= 2, f"Inputs must be a batch (N, ...), not of shape {tuple(x.shape)}.")
    require(x.numel() > 0, "The data is empty.")
    require(x.is_floating_point(), f"Inputs must be floats, not {x.dtype}. For 0-255, use x / 255.")
    low, high = map(float, torch.aminmax(x.detach()))
    require(math.isfinite(low) and math.isfinite(high), "The inputs hold NaN or infinite values.")
    if bounds is not None:
        require(bounds[0] < bounds[1], f"bounds must be (low, high), not {bounds}.")
        floor, ceiling = torch.tensor(bounds, dtype=x.dtype, device="cpu").tolist()
        require(
            floor <= low and high <= ceiling,
            f"The inputs span [{low:.4g}, {high:.4g}], outside the bounds {list(bounds)}. If they "
            "are normalised, pass raw pixels and move the normalisation into the model, as in "
            "nn.Sequential(defend.Normalize(mean, std), model). Otherwise set bounds.",
        )


def check_labels(y: Tensor, count: int, classes: int | None) -> None:
    require(isinstance(y, Tensor), f"Labels must be a tensor, not {type(y).__name__}.")
    require(
        y.shape == (count,),
        f"Expected one class number for each of {count} inputs, not shape {tuple(y.shape)}.",
    )
    require(not y.is_floating_point() or y.eq(y.round()).all(), "Labels must be whole numbers.")
    low, high = int(y.min()), int(y.max())
    require(low >= 0, f"Labels are class numbers from 0, but one is {low}.")
    if classes is not None:
        require(
            high < classes, f"A label is {high}, but the model's classes are 0 to {classes - 1}."
        )


def check_model(model: nn.Module, x: Tensor) -> int:
    """The number of classes, once the model has turned the few inputs `x` into logits."""
    x = x.detach().to(*placement(model, x))
    try:
        with mode(model, training=False):
            out = model(x.requires_grad_().clone())
    except RuntimeError as error:
        shape, cause = tuple(x.shape[1:]), str(error).splitlines()[0]
        raise DefendError(f"The model cannot take inputs of shape {shape}: {cause}") from error
    require(isinstance(out, Tensor), f"The model must return logits, not {type(out).__name__}.")
    require(
        out.dim() in (1, 2) and len(out) == len(x),
        f"The model turns inputs {tuple(x.shape)} into {tuple(out.shape)}, not (N, classes).",
    )
    require(out.isfinite().all(), "The model's outputs hold NaN or infinite values.")
    rows = out.detach().reshape(len(x), -1)
    rounding = 8 * torch.finfo(out.dtype).eps
    sums_to_one = rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < rounding
    require(
        not (sums_to_one and rows.shape[1] > 1) and not _ends_in_sigmoid(out),
        "The model returns probabilities, which saturate and would hide its gradients. Remove the "
        "final softmax or sigmoid so that it returns logits; log-probabilities work too.",
    )
    return max(rows.shape[1], 2)


def _ends_in_sigmoid(out: Tensor) -> bool:
    node = out.grad_fn
    while node is not None and node.name().startswith(("Squeeze", "View", "Select", "Reshape")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
