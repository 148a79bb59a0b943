"""Everything that depends on the kind of device."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import torch
from torch import Tensor, nn

from defend.backends import kernels, ranks
from defend.backends.precision import Precision, full_precision, has_fast_bfloat16
from defend.backends.tuning import Pick, fastest
from defend.errors import DefendError

_CPU_BLOCK_VALUES = 1024 * 784


@dataclass(frozen=True)
class Backend:
    """A device, with its generators, its precision, its kernels and its sizes of batch."""

    device: torch.device

    @staticmethod
    def choose(name: str | torch.device | None, home: torch.device | None = None) -> "Backend":
        """The named device; or else `home`, if that is an accelerator; or else CUDA if present."""
        if name is None and home is not None and home.type != "cpu":
            return Backend(home)
        if name is None:
            name = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            return Backend(torch.zeros(1, device=name).device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise DefendError(f"Device {name!r} cannot be used: {error}".splitlines()[0]) from error

    @property
    def _is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def _has_generator(self) -> bool:
        """Whether the device has a global generator beside the CPU's."""
        return self.device.type == "cuda"

    @property
    def environment(self) -> dict[str, str]:
        """The versions and the hardware that a result is made with."""
        hardware = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
        hardware += f", {torch.get_num_threads()} of {os.cpu_count()} threads"
        if not self._is_cpu:
            named = getattr(torch.get_device_module(self.device), "get_device_name", str)
            hardware = f"{named(self.device)}; {hardware}"
        return {
            "defend": version("defend"),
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
        if self._has_generator:
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def generator_states(self) -> dict[str, Tensor]:
        own = {"cuda": torch.cuda.get_rng_state(self.device)} if self._has_generator else {}
        return {"cpu": torch.get_rng_state(), **own}

    def restore_generators(self, states: dict[str, Tensor]) -> None:
        torch.set_rng_state(states["cpu"])
        if self._has_generator and "cuda" in states:
            torch.cuda.set_rng_state(states["cuda"], self.device)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Gradients on and autocast off, whatever the caller set; generators restored after."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.random.fork_rng([self.device] if self._has_generator else []),
        ):
            yield

    @contextmanager
    def exact(self, model: nn.Module) -> Iterator[None]:
        """As `isolated`, and in the full precision that verdicts need."""
        recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        # cuDNN refuses a recurrent layer's backward pass in eval mode.
        with self.isolated(), full_precision(without_cudnn=recurrent):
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
        budget, most = (16 << 20, 1024) if self._is_cpu else (1 << 30, 16384)
        return max(4, min(most, budget * len(x) // max(sum(sizes.values()), x.nbytes)))

    @property
    def block_values(self) -> int:
        """How many input values an attack holds its state for at once."""
        return _CPU_BLOCK_VALUES * (1 if self._is_cpu else 16)

    def surely(self, condition: Tensor) -> bool:
        """Whether all of `condition` holds; always False where asking would stall the device."""
        return self._is_cpu and bool(condition.all())
