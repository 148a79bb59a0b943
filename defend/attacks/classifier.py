"""A user's model as the attacks see it: in eval mode, in batches, and left as it was found."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from defend.attacks.geometry import Bounds
from defend.attacks.margins import classify, margin
from defend.backends.checks import check_inputs, check_labels, check_model
from defend.backends.device import batch_size_for, isolated, mode, placement, without_tf32
from defend.backends.kernels import tune
from defend.errors import require

T = TypeVar("T")
_BLOCK_VALUES = 1024 * 784  # input values that an attack holds its state for at once, on a CPU


class Classifier:
    """Searches run on a tuned float32 (or wider) form; `exact` and `wrong` ask the model itself."""

    def __init__(self, model: nn.Module, x: Tensor, bounds: Bounds) -> None:
        self.model, self.bounds = model, bounds
        self.device, self.model_dtype = placement(model, x)
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self._search_dtype = torch.promote_types(self.model_dtype, torch.float32)

        # Fixed noise, so that nothing learnt about the model depends on the images or their order.
        low, high = bounds or (-1.0, 1.0)
        noise = torch.rand((3, *x.shape[1:]), generator=self.generator(0), device=self.device)
        noise = (low + (high - low) * noise).to(self.dtype)
        sample = torch.cat([noise, x[:1].detach().to(noise)])
        self.classes = check_model(model, sample)

        reduced = self.model_dtype != self._search_dtype
        search = copy.deepcopy(model).float() if reduced else model
        self._search = tune(search, sample.to(self._search_dtype))
        self.batch_size = batch_size_for(self._search, sample.to(self._search_dtype))
        values = _BLOCK_VALUES * (1 if self.device.type == "cpu" else 16)
        self.block_size = max(self.batch_size, values // x[0].numel())

        first, second = self.exact(noise), self.exact(noise)
        resolution = max(torch.finfo(self.model_dtype).eps, torch.finfo(self.dtype).eps)
        self._rounding = resolution * (2 if reduced else 128)
        self._scale = float(first.abs().amax(1).median())
        self._jitter = float((first - second).abs().max())
        self.randomised = self._jitter > self._rounding * self._scale

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def blocks(self, x: Tensor, y: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels on the model's device, a block at a time. No `y`: the predictions."""
        if y is not None:
            check_labels(y, len(x), self.classes)
        for start in range(0, len(x), self.block_size):
            rows = slice(start, start + self.block_size)
            block = x[rows].detach().to(self.device, self.dtype, copy=True).contiguous()
            if y is None:
                yield block, self.predict(block)
            else:
                yield block, y[rows].to(self.device, torch.int64, copy=True)

    def _forward(self, model: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
        # The copy protects `x` from a model that works in place.
        return classify(model, x.to(dtype, copy=True)).to(self.dtype)

    def _each_batch(self, work: Callable[..., T], *tensors: Tensor) -> list[T]:
        """`work` on each batch. When the device runs out of memory, batches halve for good."""
        results: list[T] = []
        start = 0
        while start < len(tensors[0]) or not results:
            batch = [tensor[start : start + self.batch_size] for tensor in tensors]
            try:
                results.append(work(*batch))
                start += self.batch_size
            except torch.OutOfMemoryError:
                if len(batch[0]) == 1:
                    raise
                self.batch_size = len(batch[0]) // 2
        return results

    def _batched(self, model: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
        if len(x) == 0:
            return x.new_zeros(0, self.classes)
        with torch.no_grad():
            return torch.cat(self._each_batch(lambda batch: self._forward(model, batch, dtype), x))

    def logits(self, x: Tensor) -> Tensor:
        return self._batched(self._search, x, self._search_dtype)

    def exact(self, x: Tensor) -> Tensor:
        return self._batched(self.model, x, self.model_dtype)

    def tolerance(self, logits: Tensor) -> Tensor:
        """How far another batch size or kernel could move a difference of these logits."""
        return self._rounding * (logits.abs().amax(1) + self._scale) + self._jitter

    def fooled(self, logits: Tensor, y: Tensor) -> Tensor:
        """Where another class leads `y` by more than rounding could undo."""
        return margin(logits, y) > self.tolerance(logits)

    def predict(self, x: Tensor, logits: Tensor | None = None) -> Tensor:
        """The classes that the user's model gives. It sees a near tie again, alone."""
        logits = self.logits(x) if logits is None else logits
        require(not logits.isnan().any(), "The model's outputs hold NaN on some of these inputs.")
        classes = logits.argmax(1)
        if not self.randomised:
            for i in (-margin(logits, classes) < self.tolerance(logits)).nonzero()[:, 0].tolist():
                classes[i] = self.exact(x[i : i + 1])[0].argmax()
        return classes

    def wrong(self, x: Tensor, y: Tensor) -> Tensor:
        """Confirm on the user's own model where `x` is not classified as `y`."""
        return self.predict(x, self.exact(x)) != y

    def gradient(
        self, x: Tensor, loss: Callable[..., Tensor], *rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of `loss(logits, *rows)`: zero where none is finite."""

        def differentiate(batch: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
            leaf = batch.detach().requires_grad_()
            out = self._forward(self._search, leaf, self._search_dtype)
            total = loss(out, *rest).sum().requires_grad_()
            return out.detach(), torch.autograd.grad(total, leaf, materialize_grads=True)[0]

        logits, slopes = zip(*self._each_batch(differentiate, x, *rows), strict=True)
        return torch.cat(logits), torch.cat(slopes).nan_to_num_(0.0, 0.0, 0.0)


@contextmanager
def examine(model: nn.Module, x: Tensor, bounds: Bounds) -> Iterator[Classifier]:
    """Check the model and inputs, and hold the model still while it is attacked."""
    check_inputs(x, bounds)
    device, _ = placement(model, x)
    with isolated(device), without_tf32(device), mode(model, training=False):
        yield Classifier(model, x, bounds)


def attack_all(
    net: Classifier,
    x: Tensor,
    y: Tensor | None,
    attack: Callable[[Tensor, Tensor], Sequence[Tensor]],
) -> list[Tensor]:
    """The tensors that `attack(x, y)` gives for each block, joined on the device of `x`."""
    results: list[Tensor] = []
    for i, block in enumerate(net.blocks(x, y)):
        parts = attack(*block)
        results = results or [p.new_empty(len(x), *p.shape[1:], device=x.device) for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[i * net.block_size :][: len(part)] = part
    return results
