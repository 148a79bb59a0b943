"""Everything that depends on the kind of device."""

import multiprocessing
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor, nn

from defend.backends import kernels, ranks
from defend.backends.precision import Precision, full_precision, has_fast_bfloat16, repeatable
from defend.backends.tuning import Pick, fastest
from defend.errors import require

_CPU_BLOCK_VALUES = 1024 * 784
_STEPS_UNSEEN = 10  # of a search on an accelerator, between two looks at it
_MOST_WORKERS = 4


@dataclass(frozen=True)
class Backend:
    """A device, with its generators, its precision, its kernels and its sizes of batch."""

    device: torch.device

    @staticmethod
    def choose(
        name: str | torch.device | None, home: torch.device | None = None, *dtypes: torch.dtype
    ) -> Backend:
        """The named device; or else `home`, if that is an accelerator; or else any accelerator.

        One that cannot hold all the `dtypes`, as Apple's cannot hold float64, is passed over.
        """
        if name is None and home is not None and home.type != "cpu":
            return Backend(home)
        chosen = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        try:
            tried = [
                torch.zeros(1, dtype=dtype, device=chosen) for dtype in (torch.float32, *dtypes)
            ]
        except (RuntimeError, AssertionError, ImportError, TypeError) as error:
            require(name is None, f"Device {name!r} cannot be used: {error}".splitlines()[0])
            return Backend(torch.device("cpu"))
        return Backend(tried[0].device)

    @property
    def _is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.device)

    @property
    def environment(self) -> dict[str, str]:
        """The versions and the hardware that a result is made with."""
        hardware = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
        hardware += f", {torch.get_num_threads()} of {os.cpu_count()} threads"
        if not self._is_cpu:
            named = getattr(self._module, "get_device_name", str)
            hardware = f"{named(self.device)}; {hardware}"
        return {
            "defend": next((own.version for own in distributions(name="defend")), "not installed"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "system": platform.system(),
            "hardware": hardware + f", {ranks.count()} processes" * (ranks.count() > 1),
        }

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def seed(self, seed: int) -> None:
        """Seed the global generators that `isolated` restores, and no others."""
        torch.default_generator.manual_seed(seed)
        if not self._is_cpu:
            self._module.set_rng_state(self.generator(seed).get_state(), self.device)

    def generator_states(self) -> dict[str, Tensor]:
        own = {} if self._is_cpu else {self.device.type: self._module.get_rng_state(self.device)}
        return {"cpu": torch.get_rng_state(), **own}

    def restore_generators(self, states: dict[str, Tensor]) -> None:
        torch.set_rng_state(states["cpu"])
        if not self._is_cpu and self.device.type in states:
            self._module.set_rng_state(states[self.device.type], self.device)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Gradients on and autocast off, whatever the caller set; generators restored after."""
        states = self.generator_states()
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(self.device.type, enabled=False),
            ):
                yield
        finally:
            self.restore_generators(states)

    @contextmanager
    def exact(self, model: nn.Module) -> Iterator[None]:
        """As `isolated`, in the full precision that verdicts need, and the same every time."""
        recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        # cuDNN refuses a recurrent layer's backward pass in eval mode.
        with self.isolated(), full_precision(without_cudnn=recurrent), repeatable():
            yield

    def tuned(
        self, model: nn.Module, x: Tensor, pick: Pick, *, training: Precision | None = None
    ) -> nn.Module:
        """The fastest form of `model` that agrees with it on the few inputs `x`.

        `pick` finds the scores in the model's output.
        Only `training` may use bfloat16, so that it never decides a verdict.
        """
        if not self._is_cpu:
            return model
        kernels.keep_freed_memory()
        wanted = training == "bfloat16" or (training == "auto" and has_fast_bfloat16())
        reduced = wanted and x.dtype == torch.float32
        return fastest(model, x, pick, training=bool(training), bfloat16=reduced)

    def batch_size(self, model: nn.Module, x: Tensor) -> int:
        """As many inputs like `x` as keep their activations in a CPU's cache, or 1 GB of a GPU."""
        sizes: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.dim() and len(tensor) == len(x):
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            model(x.detach().requires_grad_())
        # Weights that outgrow the cache are read anew for each batch, so those get larger batches.
        weights = sum(weight.nbytes for weight in model.parameters())
        on_cpu = min(max(16 << 20, 4 * weights), 256 << 20)
        budget, most = (on_cpu, 1024) if self._is_cpu else (1 << 30, 16384)
        return max(4, min(most, budget * len(x) // max(sum(sizes.values()), x.nbytes)))

    @property
    def block_values(self) -> int:
        """How many input values an attack holds its state for at once."""
        return _CPU_BLOCK_VALUES * (1 if self._is_cpu else 16)

    @property
    def reads_freely(self) -> bool:
        """Whether a value can be read at no cost. An accelerator must first finish all its work."""
        return self._is_cpu

    def surely(self, condition: Tensor) -> bool:
        """Whether all of `condition` holds; always False where asking would stall the device."""
        return self.reads_freely and bool(condition.all())

    def looks_after(self, step: int, every: int = _STEPS_UNSEEN) -> bool:
        """Whether a search should now see which of its images are finished, and drop those."""
        return self.reads_freely or (step + 1) % every == 0

    def copies(self, x: Tensor, most: int) -> int:
        """How many tries for each of `x` to run side by side. A CPU gains nothing by that."""
        return 1 if self._is_cpu else max(1, min(most, self.block_values // max(1, x.numel())))

    def receive(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """On this device. A copy to an accelerator goes on while the host does."""
        return tensor.to(self.device, dtype, non_blocking=not self._is_cpu)

    def feeding(self, x: Tensor) -> dict[str, Any]:
        """A loader's keywords for streaming inputs like `x` here."""
        if self._is_cpu or x.device.type != "cpu":
            return {}
        # Workers that are not forked run the user's script again, which it may not expect.
        may_fork = sys.platform == "linux" and multiprocessing.get_start_method(True) != "spawn"
        workers = min(_MOST_WORKERS, (os.cpu_count() or 1) - 1) * may_fork
        forked = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        return forked | {"pin_memory": self.device.type != "mps"}
