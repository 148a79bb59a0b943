"""For each operation, bounds on its output from bounds on its inputs (Gowal et al. 2018)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from defend.backends.kernels import conv2d, flatten
from defend.backends.products import linear
from defend.bounds.interval import RULES, Interval, NoRule
from defend.threats.rows import per_image

# No output of these falls when an input rises, so they map the lowest corner to the lowest.
_RISING = (
    *("relu", "relu6", "tanh", "hardtanh", "hardsigmoid", "logsigmoid", "log_sigmoid", "selu"),
    *("sigmoid", "exp", "round", "floor", "ceil", "clamp", "clip", "clamp_min", "clamp_max"),
    *("clone", "sum", "mean", "amax", "amin", "pad", "repeat", "index_select", "pixel_shuffle"),
    *(f"{kind}_pool{n}d" for kind in ("max", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)),
)
# These only rearrange values, and their output may share memory with their input.
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_VIEWS = (
    *(*_RESHAPES, "permute", "transpose", "movedim", "expand"),
    *("narrow", "select", "slice", "chunk", "split", "unbind"),
)
_LOWEST_POINT = {"silu": -1.2784645, "gelu": -0.7517915, "mish": -1.1924312, "hardswish": -1.5}
_LOWEST_POINT |= dict.fromkeys(("abs", "leaky_relu", "elu", "prelu"), 0.0)


def _function(name: str) -> Any:
    name = "reshape" if name == "view" else name  # a bound's layout may differ from the tensor's
    homes = (F, Tensor, torch, torch.ops.aten)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def _ends(value: Any) -> tuple[Any, Any]:
    return value.ends if isinstance(value, Interval) else (value, value)


def _constant(name: str, *values: Any) -> None:
    if any(isinstance(value, Interval) for value in values):
        raise NoRule(f"{name} with weights or settings that depend on the input")


def _on_corners(name: str, function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    _constant(name, *args, *kwargs.values())
    converts = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if converts or kwargs.get("return_indices"):
        raise NoRule(f"{name} with indices or another dtype")
    low, high = (function(end, *args, **kwargs) for end in x.ends)
    made = partial(Interval, view_of=x if name in (*_VIEWS, "getitem") else None)
    if isinstance(low, tuple | list):
        return tuple(made(*pair) for pair in zip(low, high, strict=True))
    out = made(low, high)
    out.affine = x.affine if name in _RESHAPES and low.shape == x.shape else None
    return out


def _rising_unless_negative(name: str, position: int, keyword: str) -> Callable[..., Any]:
    """For an operation that rises with its input as long as this one argument is not negative."""

    def rule(x: Interval, *args: Any, **kwargs: Any) -> Any:
        value = args[position] if len(args) > position else kwargs.get(keyword)
        if value is not None and value < 0:
            raise NoRule(f"{name} with a negative {keyword}")
        return _on_corners(name, _function(name), x, *args, **kwargs)

    return rule


def _valley(function: Any, lowest: float, x: Interval, *args: Any, **kwargs: Any) -> Interval:
    """For a function whose least value on an interval is at an end, or nearest to `lowest`."""
    _constant("An activation", *args, *kwargs.values())
    low, high = x.ends
    bottom = torch.full_like(low, lowest).clamp(low, high)
    a, b, c = (function(point, *args, **kwargs) for point in (low, high, bottom))
    return Interval(a.minimum(b).minimum(c), a.maximum(b).maximum(c))


def _either_way(name: str) -> Callable[..., Interval]:
    """For a function of two arguments that rises with each."""
    return lambda a, b: Interval(*map(_function(name), _ends(a), _ends(b), strict=True))


def _joined(name: str) -> Callable[..., Interval]:
    def rule(parts: Sequence[Any], *args: Any, **kwargs: Any) -> Interval:
        sides = zip(*map(_ends, parts), strict=True)
        return Interval(*(_function(name)(side, *args, **kwargs) for side in sides))

    return rule


def _mul(a: Any, b: Any) -> Interval:
    if not isinstance(a, Interval):
        a, b = b, a
    products = [u * v for u in a.ends for v in (b.ends if isinstance(b, Interval) else [b])]
    low = high = products[0]
    for product in products[1:]:
        low, high = low.minimum(product), high.maximum(product)
    return Interval(low, high)


def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> Interval:
    if isinstance(b, Interval):
        raise NoRule("Dividing by a value that depends on the input")
    u, v = (torch.div(end, b, rounding_mode=rounding_mode) for end in a.ends)
    return Interval(u.minimum(v), u.maximum(v))


def _add(a: Any, b: Any, *, alpha: float = 1) -> Interval:
    (low, high), ends = _ends(a), _ends(b)
    least, most = ends if alpha == 1 else [alpha * end for end in ends][:: 1 if alpha > 0 else -1]
    return Interval(low + least, high + most)


def _tuned_in_training(tuned: Any, own: Any) -> Any:
    """A proof rests on torch's own kernels."""
    return tuned if torch.is_grad_enabled() else own


def _linear(x: Interval, weight: Tensor, bias: Tensor | None = None) -> Interval:
    _constant("linear", weight, bias)
    centre, radius = x.middle
    product = _tuned_in_training(linear, F.linear)
    centre, radius = product(centre, weight, bias), product(radius, weight.abs())
    out = Interval.around(centre, radius)
    out.affine = (Interval(*x.ends), weight, bias) if x.ndim == weight.dim() == 2 else None
    return out


def _matmul(x: Any, weight: Any) -> Interval:
    _constant("matmul", weight)
    if weight.dim() > 2:
        raise NoRule("matmul with a batch of matrices")
    return _linear(x, weight.t())


def _convolution(name: str) -> Callable[..., Interval]:
    def rule(x: Interval, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Interval:
        _constant(name, weight, bias)
        convolve = _tuned_in_training(conv2d, F.conv2d) if name == "conv2d" else _function(name)
        centre, radius = x.middle
        centre = convolve(centre, weight, bias, *args, **kwargs)
        radius = convolve(radius, weight.abs(), None, *args, **kwargs)
        return Interval.around(centre, radius)

    return rule


def _batch_norm(x: Interval, *args: Any, **kwargs: Any) -> Interval:
    """In training mode it uses the statistics of the centres, which is a guide and no proof."""
    names = ["running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"]
    if len(args) > len(names):  # torch's inner function, which an exported model calls
        names = [*names[2:4], *names[:2], *names[4:]]
    given: dict[str, Any] = dict.fromkeys(names[:4]) | dict(zip(names, args, strict=False)) | kwargs
    _constant("batch_norm", *given.values())
    (centre, radius), variance = x.middle, given["running_var"]
    if given.get("training"):
        if not torch.is_grad_enabled():
            raise NoRule("Batch norm that uses each batch's own statistics")
        # With the channels last, as the tuned kernels keep them, so that the gradient is too.
        rows = centre.movedim(1, -1).flatten(0, -2)
        variance = (rows - rows.mean(0)).square().mean(0)
    gain = (variance + given.get("eps", 1e-5)).rsqrt()
    gain = gain if given["weight"] is None else gain * given["weight"].abs()
    centre, radius = (
        F.batch_norm(centre, **given),
        radius * per_image(gain, radius[0]),
    )
    return Interval.around(centre, radius)


def _dropout(x: Interval, p: float = 0.5, training: bool = True, train: bool = True) -> Interval:
    """Interval training leaves dropout out."""
    if p and training and train and not torch.is_grad_enabled():
        raise NoRule("Dropout in eval mode")
    return x


def _same(x: Interval, *args: Any, **kwargs: Any) -> Interval:
    """For a change of device or dtype that changes nothing."""
    like: list[Any] = [a.ends[0] if isinstance(a, Interval) else a for a in args]
    moved = x.ends[0].to(*like, **kwargs)
    if (moved.dtype, moved.device) != (x.dtype, x.device):
        raise NoRule(f"Converting to {moved.dtype} on {moved.device}")
    return x.clone() if kwargs.get("copy") else x


def _extreme(name: str) -> Callable[..., Any]:
    """`max(a, b)`, or `max(x, dim)` with its values and without their places."""

    def rule(x: Any, other: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(other, Tensor | Interval):
            return RULES[f"{name}imum"](x, other)
        return _Values(RULES[f"a{name}"](x, *([] if other is None else [other]), *args, **kwargs))

    return rule


class _Values:
    def __init__(self, values: Interval) -> None:
        self.values = values

    def __getitem__(self, index: int) -> Any:
        return (self.values, None)[index]


class Squashed(Interval):
    """Probabilities or their logarithms. As a model's output they rank classes as `before` does."""

    before: Interval

    def become(self, other: Interval) -> Interval:
        raise NoRule("Changing probabilities in place")


def _softmax(
    x: Interval, dim: int | None = None, *_: Any, log: bool = False, **__: Any
) -> Interval:
    if x.ndim != 2 or dim not in (None, 1, -1):
        raise NoRule("softmax over other than the classes")
    bottom, top = (-torch.inf, 0.0) if log else (0.0, 1.0)
    out = Squashed(torch.full_like(x.ends[0], bottom), torch.full_like(x.ends[0], top))
    out.before = Interval(*x.ends)
    out.before.affine = x.affine
    return out


for _name in (*_RISING, *_VIEWS):
    RULES[_name] = partial(_on_corners, _name, _function(_name))
for _name, _lowest in _LOWEST_POINT.items():
    RULES[_name] = partial(_valley, _function(_name), _lowest)
for _n in (1, 2, 3):
    RULES[f"avg_pool{_n}d"] = _rising_unless_negative(f"avg_pool{_n}d", 5, "divisor_override")
    RULES[f"conv{_n}d"] = _convolution(f"conv{_n}d")
    RULES[f"conv_transpose{_n}d"] = _convolution(f"conv_transpose{_n}d")
    RULES[f"dropout{_n}d"] = _dropout
RULES.update({name: _joined(name) for name in ("cat", "concat", "stack")})
RULES.update({name: _either_way(name) for name in ("maximum", "minimum")})
RULES.update(
    flatten=partial(_on_corners, "flatten", flatten),
    dropout=_dropout,
    feature_dropout=_dropout,
    max=_extreme("max"),
    min=_extreme("min"),
    softplus=_rising_unless_negative("softplus", 0, "beta"),
    getitem=lambda x, index: _on_corners("getitem", Tensor.__getitem__, x, index),
    add=_add,
    sub=lambda a, b, alpha=1: _add(a, b, alpha=-alpha),
    rsub=lambda a, b: _add(b, a, alpha=-1),
    neg=lambda x: _mul(x, -1),
    mul=_mul,
    div=_div,
    linear=_linear,
    matmul=_matmul,
    mm=_matmul,
    batch_norm=_batch_norm,
    softmax=_softmax,
    log_softmax=partial(_softmax, log=True),
    to=_same,
    type_as=_same,
    float=lambda x: _same(x, torch.float32),
    double=lambda x: _same(x, torch.float64),
    view_as=lambda x, other: x.view(other.shape),
    detach=lambda x: x,
)
