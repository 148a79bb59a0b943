"""A user's model under attack: in eval mode, in batches, and left as it was found."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
from torch import Tensor, nn

from defend.backends import bulk
from defend.backends.backend import Backend
from defend.backends.modules import lent, mode, placement
from defend.data.tensors import check_classes
from defend.errors import DefendError, require
from defend.targets import outputs, surrogate
from defend.targets.adapter import Adapted, Model, as_module, probe
from defend.targets.gradients import Source, best_source
from defend.targets.margins import margin
from defend.targets.straight_through import StraightThrough
from defend.threats.box import Box

SEARCH_DRAWS = 8  # of a randomised model, for each gradient
VERDICT_DRAWS = 100
_LARGE_INPUT = 1 << 15  # values. Trying a model on several such would outlast a short attack.


def noise_like(x: Tensor, box: Box) -> Tensor:
    """Fixed inputs to try a model on, so that nothing learnt depends on the images' order."""
    generator = Backend(x.device).generator(0)
    count = 3 if x[0].numel() < _LARGE_INPUT else 1
    noise = torch.rand((count, *x.shape[1:]), generator=generator, device=x.device).to(x.dtype)
    low, high = box.pair or (-1.0, 1.0)
    return torch.cat([box.clip(low + (high - low) * noise), x[:1]])


def _widened(model: nn.Module, x: Tensor) -> nn.Module | None:
    """A float32 copy of a half-precision model, if one can be made that runs."""
    # A pruned or weight-normed layer keeps a computed weight, which cannot be copied as it is.
    values = (value for module in model.modules() for value in vars(module).values())
    computed = {id(v): v.detach() for v in values if isinstance(v, Tensor) and not v.is_leaf}
    with suppress(Exception), torch.no_grad():
        wide = copy.deepcopy(model, computed).float()
        wide(x.float().clone())
        return wide
    return None


def _generator_states(backend: Backend) -> bytes:
    own = [state.numpy() for state in backend.generator_states().values()]
    return pickle.dumps([own, random.getstate(), np.random.get_state()])


class Target:
    """Searches use `logits` and `gradient`, which are tuned, averaged or stood in for as needed.

    Verdicts use `exact` and `score`, which ask the user's own model.
    """

    def __init__(self, model: nn.Module, x: Tensor, box: Box, stand_in: nn.Module | None) -> None:
        """`x` holds some real inputs. `stand_in` is a model whose gradient is to be used."""
        self.model = model
        self.device, self.model_dtype = placement(model, x)
        self.backend = Backend(self.device)
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        x = x.to(self.device, self.dtype)
        box = box.fitted(x)
        probes = noise_like(x, box)
        self.habits = probe(model, probes)
        self.classes, self._exact = self.habits.classes, Adapted(model, self.habits)
        self.batch_size, self.draws = len(probes), 1
        self._measure_noise(probes)

        narrow = self.model_dtype != torch.promote_types(self.model_dtype, torch.float32)
        wide = _widened(model, probes) if narrow else None
        self._search_dtype = torch.float32 if wide else self.model_dtype
        x, probes = x.to(self._search_dtype), probes.to(self._search_dtype)
        self.source, self._search = self._searcher(wide or model, x, probes, box, stand_in)
        self.batch_size = self.backend.batch_size(self._search, probes)
        self.block_size = max(self.batch_size, self.backend.block_values // x[0].numel())

    def _measure_noise(self, probes: Tensor) -> None:
        """How far rounding can move the logits, and whether chance moves them further."""
        states, first = _generator_states(self.backend), self.exact(probes)
        narrow = torch.finfo(self.model_dtype).bits < 32
        resolution = max(torch.finfo(self.model_dtype).eps, torch.finfo(self.dtype).eps)
        self._rounding = resolution * (2 if narrow else 128)
        # A model that draws numbers may still repeat itself for a while.
        repeats = 2 if states == _generator_states(self.backend) else 30
        again = torch.stack([first, *(self.exact(probes) for _ in range(repeats))])
        found = torch.stack([_magnitude(first[:-1]).median(), (again - first).abs().max()])
        self._scale, self._jitter = map(float, found.cpu())
        self.randomised = self._jitter > self._rounding * self._scale
        if self.randomised:
            self.draws, self._jitter = SEARCH_DRAWS, 0.0

    def _searcher(
        self, model: nn.Module, x: Tensor, probes: Tensor, box: Box, stand_in: nn.Module | None
    ) -> tuple[Source, nn.Module]:
        plain = Adapted(model, self.habits)
        source = "surrogate" if stand_in is not None else best_source(plain, x, probes, box)
        if source == "straight-through":
            return source, StraightThrough(plain)
        tuned = Adapted(self.backend.tuned(model, probes, outputs.pick), self.habits)
        if stand_in is not None:
            habits = probe(stand_in, probes)
            require(
                habits.classes == self.classes,
                f"The surrogate has {habits.classes} classes, and the model {self.classes}.",
            )
            other = Adapted(self.backend.tuned(stand_in, probes, outputs.pick), habits)
            return source, surrogate.Surrogate(tuned, other)
        if source == "own":
            return source, tuned
        self.batch_size = 64
        student = surrogate.fitted(lambda points: self.exact(points).to(x.dtype), x, box)
        return source, surrogate.Surrogate(tuned, student)

    def like(self, x: Tensor) -> Tensor:
        """One of the inputs `x`, as a block holds it."""
        return x[:1].to(self.device, self.dtype)

    @contextmanager
    def lent_out(self) -> Iterator[nn.Module]:
        """The model for a user's attack: it gives logits, and its weights collect no gradient."""
        weights = [weight for weight in self._search.parameters() if weight.requires_grad]
        try:
            for weight in weights:
                weight.requires_grad_(False)
            with mode(self._search, training=False):
                yield self._search
        finally:
            for weight in weights:
                weight.requires_grad_(True)

    def blocks(self, x: Tensor, y: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels on the model's device, a block at a time. No `y`: the predictions."""
        if y is not None:
            check_classes(y, self.classes)
        for start in range(0, len(x), self.block_size):
            rows = slice(start, start + self.block_size)
            block = x[rows].to(self.device, self.dtype, copy=True).contiguous()
            yield block, self.predict(block) if y is None else y[rows].to(self.device, copy=True)

    def _each_batch[T](self, work: Callable[..., T], *tensors: Tensor) -> list[T]:
        """`work` on each batch. When the device runs out of memory, batches halve for good."""
        results: list[T] = []
        start = 0
        while start < len(tensors[0]):
            batch = [tensor[start : start + self.batch_size] for tensor in tensors]
            try:
                results.append(work(*batch))
                start += self.batch_size
            except torch.OutOfMemoryError:
                if len(batch[0]) == 1:
                    raise
                self.batch_size = len(batch[0]) // 2
        return results

    def _batched(self, net: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
        if len(x) == 0:
            return x.new_zeros(0, self.classes)
        with torch.no_grad():
            return _joined(self._each_batch(lambda batch: net(batch.to(dtype)), x)).to(self.dtype)

    def logits(self, x: Tensor) -> Tensor:
        """For a randomised model, their mean over several draws."""
        return _mean(
            [self._batched(self._search, x, self._search_dtype) for _ in range(self.draws)]
        )

    def gradient(
        self, x: Tensor, loss: Callable[..., Tensor], *rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`logits`, and the gradient of `loss(logits, *rows)`: zero where none is finite."""

        def differentiate(batch: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
            leaf = batch.detach().requires_grad_()
            out = self._search(leaf.to(self._search_dtype)).to(self.dtype)
            total = loss(out, *rest).sum().requires_grad_()
            return out.detach(), torch.autograd.grad(total, leaf, materialize_grads=True)[0]

        def draw() -> list[Tensor]:
            logits, slopes = zip(*self._each_batch(differentiate, x, *rows), strict=True)
            return [_joined(logits), _joined(slopes).nan_to_num(0.0, 0.0, 0.0).contiguous()]

        logits, slopes = zip(*(draw() for _ in range(self.draws)), strict=True)
        return _mean(logits), _mean(slopes)

    def exact_gradient(
        self, x: Tensor, loss: Callable[..., Tensor], *rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`gradient`, with ties broken as the user's own model breaks them."""
        with bulk.avoided():
            return self.gradient(x, loss, *rows)

    def exact(self, x: Tensor) -> Tensor:
        return self._batched(self._exact, x, self.model_dtype)

    def tolerance(self, logits: Tensor) -> Tensor:
        """How far another batch size or kernel could move a difference of these logits."""
        return self._rounding * (_magnitude(logits) + self._scale) + self._jitter

    def decided(self, lead: Tensor, logits: Tensor) -> Tensor:
        """Where a search may stop, since its `lead` is more than rounding could undo.

        A randomised model's next draw may be right again, so there a search goes on to its end.
        """
        return (lead > self.tolerance(logits)) & (not self.randomised)

    def predict(self, x: Tensor, logits: Tensor | None = None) -> Tensor:
        """The classes that the user's model gives. It sees a near tie again: on a CPU, alone."""
        with bulk.avoided():
            logits = self.logits(x) if logits is None else logits
        classes = logits.argmax(1)
        clear = -margin(logits, classes) >= (0 if self.randomised else self.tolerance(logits))
        if len(ties := (~clear).nonzero()[:, 0]):
            require(
                not logits.isnan().any(), "The model's outputs hold NaN on some of these inputs."
            )
            for rows in ties.split(1 if self.backend.reads_freely else len(ties)):
                classes[rows] = self.exact(x[rows]).argmax(1)
        return classes

    def verdict(self, x: Tensor, y: Tensor, draws: int = VERDICT_DRAWS) -> tuple[Tensor, Tensor]:
        """Whether the user's model gives each input its label (1 or 0), and the margin.

        For a randomised model, these are means over fresh `draws`.
        """
        drawn = [self.exact(x) for _ in range(draws if self.randomised else 1)]
        right = [(self.predict(x, logits) == y).to(self.dtype) for logits in drawn]
        return _mean(right), _mean([margin(logits, y) for logits in drawn])

    def right(self, x: Tensor, y: Tensor, logits: Tensor | None = None) -> Tensor:
        """A quicker `verdict`: by the tuned form but for near ties, or on fewer draws."""
        if self.randomised:
            return self.verdict(x, y, 2 * SEARCH_DRAWS)[0]
        return (self.predict(x, logits) == y).to(self.dtype)

    def wrong(self, x: Tensor, y: Tensor) -> Tensor:
        """Confirm on the user's own model where `x` is not classified as `y`, or mostly not."""
        return self.verdict(x, y, 4 * SEARCH_DRAWS)[0] <= 0.5


def _magnitude(logits: Tensor) -> Tensor:
    return logits.where(logits > outputs.MASKED, 0).abs().amax(1)


def _joined(batches: Sequence[Tensor]) -> Tensor:
    return batches[0] if len(batches) == 1 else torch.cat(list(batches))


def _mean(draws: Sequence[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(list(draws)).mean(0)


@contextmanager
def examine(
    model: Model,
    x: Tensor,
    box: Box,
    *,
    surrogate: Model | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Iterator[Target]:
    """Hold the model still while it is attacked, by default on its own device."""
    module = as_module(model, x)
    other = None if surrogate is None else as_module(surrogate, x)
    backend = Backend.choose(device or placement(module, x)[0])
    with ExitStack() as held:
        held.enter_context(backend.exact(module))
        for each in (module,) if other is None else (module, other):
            held.enter_context(lent(each, x, backend.device, widen=False))
            held.enter_context(mode(each, training=False))
        backend.seed(seed)
        yield Target(module, x.to(backend.device), box, other)


def best_device(
    named: str | torch.device | None, x: Tensor, *models: Model | None
) -> str | torch.device:
    """The named device; or else an accelerator, if there is one on which these models run."""
    modules = [as_module(model, x) for model in models if model is not None]
    home, dtype = placement(modules[0], x)
    device = Backend.choose(named, home, dtype, x.dtype).device
    try:
        for module in modules if named is None and device != home else ():
            with lent(module, x, device, widen=False):
                probe(module, x[:2].to(device))
    except DefendError:  # such as a function that holds tensors of its own on the CPU
        return home
    return device


def attack_all(
    target: Target,
    x: Tensor,
    y: Tensor | None,
    attack: Callable[[Tensor, Tensor], Sequence[Tensor]],
) -> list[Tensor]:
    """The tensors that `attack(x, y)` gives for each block, joined on the device of `x`."""
    results: list[Tensor] = []
    for i, block in enumerate(target.blocks(x, y)):
        parts = attack(*block)
        results = results or [p.new_empty(len(x), *p.shape[1:], device=x.device) for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[i * target.block_size :][: len(part)] = part
    return results
