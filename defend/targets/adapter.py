"""The one adapter between any model and the code that attacks or trains it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from defend.backends.modules import mode, placement
from defend.backends.tuning import Tuned
from defend.errors import DefendError, require
from defend.targets import outputs

Model = nn.Module | Callable[[Tensor], Any]


class Function(nn.Module):
    """A plain function, with the modules that it calls as its children.

    So their modes, devices and weights are handled as if the function were a module's `forward`.
    """

    def __init__(self, function: Callable[[Tensor], Any], x: Tensor) -> None:
        super().__init__()
        self.function, called = function, list[nn.Module]()
        with ExitStack() as held, torch.no_grad(), torch.random.fork_rng([]):

            def note(module: nn.Module, _: Any) -> None:
                if not any(module in outer.modules() for outer in called):
                    called.append(module)
                    held.enter_context(mode(module, training=False))

            if isinstance(owner := getattr(function, "__self__", None), nn.Module):
                note(owner, None)
            held.enter_context(nn.modules.module.register_module_forward_pre_hook(note))
            with suppress(Exception):  # `probe` reports it, once `x` is on the modules' device
                function(x[:2].clone())
        self.parts = nn.ModuleList(called)
        self.training = self.parts.training = False

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def as_module(model: Model, x: Tensor) -> nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    require(callable(model), f"The model must be a module or a function, not {model!r}.")
    return model if isinstance(model, nn.Module) else Function(model, x)


@dataclass(frozen=True)
class Habits:
    """What a model needs of its inputs, and what its outputs are."""

    classes: int = 0
    probabilities: bool = False
    fewest: int = 1  # inputs in a batch
    most: int | None = None


class Adapted(nn.Module):
    """`model` as a function from any number of inputs to logits (N, classes)."""

    gives_logits = True

    def __init__(self, model: nn.Module, habits: Habits) -> None:
        super().__init__()
        self.model, self.habits = model, habits

    def __getattr__(self, name: str) -> Any:
        """A user's objective or attack may call the model's own layers and methods."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("_"):
                raise
            return getattr(self.model.model if isinstance(self.model, Tuned) else self.model, name)

    def scores(self, x: Tensor) -> Tensor:
        """The model's own output, for a batch of a size that it takes."""
        out = outputs.pick(self.model(x.clone()))  # a model may work in place
        require(isinstance(out, Tensor), f"The model must return logits, not {type(out).__name__}.")
        require(out.is_floating_point(), f"The model must return class scores, not {out.dtype}.")
        sizes = [size for size in out.shape if size != 1]
        require(
            len(sizes) <= 1 + (len(x) > 1) and (len(x) == 1 or sizes[:1] == [len(x)]),
            f"The model turns inputs {tuple(x.shape)} into {tuple(out.shape)}, not (N, classes).",
        )
        return out  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> Tensor:
        count, habits = len(x), self.habits
        if habits.most is not None and count > habits.most:
            return torch.cat([self.forward(part) for part in x.split(habits.most)])
        if count < habits.fewest:
            return self.forward(x[torch.arange(habits.fewest, device=x.device) % count])[:count]
        if not habits.probabilities:
            return outputs.as_logits(outputs.as_rows(self.scores(x), x), probabilities=False)
        with outputs.Squashing() as squashing:
            out = self.scores(x)
        logits = squashing.logits_of(out)
        rows = outputs.as_rows(out if logits is None else logits, x)
        return outputs.as_logits(rows, probabilities=logits is None)


def _exported_batch(model: nn.Module) -> int | None:
    """The one batch size that an exported module takes, unless it was exported with any."""
    graphs = (m.graph for m in model.modules() if isinstance(m, torch.fx.GraphModule))
    inputs = (n.meta.get("val") for g in graphs for n in g.nodes if n.op == "placeholder")
    size = getattr(next(inputs, None), "shape", [None])[0]
    return size if isinstance(size, int) else None


def _are_probabilities(net: Adapted, x: Tensor, out: Tensor) -> bool:
    """Told by their values: they stay between 0 and 1, even on inputs far from any real one."""

    def bounded(scores: Tensor) -> bool:
        return not ((scores < 0) | (scores > 1)).any()

    if not bounded(out):
        return False
    with suppress(Exception):  # a model may refuse such inputs, or a gradient
        if outputs.ends_in_affine(net.scores(x.detach().requires_grad_())):
            return False
    with suppress(Exception), torch.no_grad():
        return all(bounded(net.scores(factor * x)) for factor in (-30, 30))
    return True


def probe(model: nn.Module, x: Tensor) -> Habits:
    """Try the model on the few inputs `x`, and refuse one that gives no class scores for them."""
    size = _exported_batch(model)
    habits, rows = (
        Habits(fewest=size or 1, most=size),
        torch.arange(size or max(2, len(x)), device=x.device),
    )
    x = x.detach()[rows % len(x)].to(*placement(model, x))
    net = Adapted(model, habits)
    with mode(model, training=False), torch.random.fork_rng([]):
        try:
            with torch.no_grad():
                out = net.scores(x)
        except DefendError, torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model is the user's code
            shape, cause = tuple(x.shape[1:]), (str(error) or repr(error)).splitlines()[0]
            raise DefendError(f"The model cannot take inputs of shape {shape}: {cause}") from error
        scores = outputs.as_rows(out, x)
        require(scores.amax(1).isfinite().all(), "The model's outputs hold NaN or infinite values.")
        if size is None:
            try:
                with torch.no_grad():
                    alone = net.scores(x[:1]).numel() == scores.shape[1]
            except Exception:
                alone = False
            habits = replace(habits, fewest=1 if alone else 2)
        probabilities = _are_probabilities(net, x, scores)
    return replace(habits, classes=max(scores.shape[1], 2), probabilities=probabilities)
