"""Models, timing and tables for the benchmarks."""

import argparse
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import defend
from defend.backends.backend import Backend
from defend.backends.precision import has_fast_bfloat16
from defend.data.held import Batch
from defend.models.architectures import trades
from defend.models.blueprint import Blueprint
from defend.storage import checkpoint
from defend.storage.card import Card, card_on

sys.modules["visdom"] = types.ModuleType("visdom")  # adv-lib imports it, and it does not build
DEVICE = Backend.choose(None).device
_TRAINED_HERE = {
    "mlp": ("mlp", defend.Plain()),
    "pgd": ("strided", defend.PGD(0.3)),
    "pgd-l2": ("strided", defend.PGD(defend.L2(2), steps=6)),
    "pgd-l1": ("strided", defend.PGD(defend.L1(10), steps=8)),
}


def _trades(path: Path) -> nn.Module:
    """The MNIST network that Zhang et al. published."""
    model = nn.Sequential(*(m for m in trades((1, 28, 28), 10) if not isinstance(m, nn.Dropout)))
    model.load_state_dict(load_file(path))
    return model


def _load(name: str, published: Path | None) -> nn.Module:
    if name == "trades":
        assert published is not None
        return _trades(published)
    if name not in _TRAINED_HERE:
        return defend.load(name)
    path = Path("runs/benchmarks") / f"{name}.safetensors"
    if not path.exists():
        architecture, objective = _TRAINED_HERE[name]
        blueprint = Blueprint(architecture, (1, 28, 28), 10)
        torch.manual_seed(0)
        model = blueprint.build()
        defend.fit(model, defend.load_data("mnist"), objective, epochs=4, learning_rate=4e-3)
        checkpoint.save(path, model, Card(blueprint, "mnist", objective.eps or 0.3))
    return defend.load(path)


def cases(sizes: dict[str, int], norm: str = "linf") -> Iterator[tuple[str, nn.Module, Batch]]:
    """Each model that the command line chooses, with its evenly spread test images."""
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(sizes)}")
    parser.add_argument("--n", type=int, help="images for each model")
    parser.add_argument("--trades", type=Path, help="the TRADES authors' weights, as safetensors")
    parser.add_argument("--norms", nargs="+", default=["linf", "l2", "l1"], help="for the audit")
    arguments = parser.parse_args()
    if norm not in arguments.norms:
        return
    for name in arguments.models or [
        name for name in sizes if name != "trades" or arguments.trades
    ]:
        model = _load(name, arguments.trades).to(DEVICE).eval().requires_grad_(False)
        x, y = defend.load_data(getattr(card_on(model), "data", None) or "mnist", "test")
        rows = torch.arange(count := arguments.n or sizes.get(name, 500)) * len(x) // count
        yield name, model, (x[rows].to(DEVICE), y[rows].to(DEVICE))


def timed(job: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job(*arguments, **keywords)
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start, result


def peak_bytes() -> int:
    """The most main memory that this process has held since `forget_peak`. It needs Linux."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def fastest(runs: list[tuple[float, Any]]) -> tuple[float, Any]:
    return min(runs, key=lambda run: run[0])


def in_batches(attack: Callable[[Tensor, Tensor], Tensor], data: Batch, size: int) -> Tensor:
    return torch.cat([attack(x, y) for x, y in zip(*(t.split(size) for t in data), strict=True)])


def right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.cat([model(batch).argmax(1) for batch in x.split(128)]) == y


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    device = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else DEVICE
    print(
        f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads, "
        f"bfloat16 instructions: {has_fast_bfloat16()}\n"
    )
    row(*names)
    row(*["---"] * len(names))
