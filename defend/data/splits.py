"""Fair samples, held-out parts, and knowing a held-out example again in any file."""

import base64
import hashlib
from collections import defaultdict

import torch
from torch import Tensor

from defend.data.held import Held, raw_bytes
from defend.errors import require

_PRINT_BYTES = 8


def order(total: int, seed: int = 0) -> Tensor:
    return torch.randperm(total, generator=torch.Generator().manual_seed(seed), device="cpu")


def sample(total: int, count: int, seed: int = 0) -> Tensor:
    """`count` rising indices below `total`, or all. Each is as likely, however data is ordered."""
    return order(total, seed)[:count].sort().values


def divided(data: Held, count: int) -> tuple[Held, Held]:
    """The rest, and `count` examples held out of it: the same ones for every variant and seed."""
    shuffled = order(len(data))
    return data.part(shuffled[count:]), data.part(shuffled[:count])


def without(data: Held, rows: Tensor) -> Held:
    shuffled = order(len(data))
    return data.part(shuffled[~torch.isin(shuffled, rows)])


def check_mixed(labels: Tensor, name: str) -> None:
    require(
        labels.min() < labels.max(),
        f"Every example of {name} has the label {int(labels[0])}, so there is nothing to learn. "
        "If it is a CSV file, check which column is the label, and set label to that.",
    )


def _prints(data: Held) -> list[bytes]:
    rows = (row for chunk in data.chunks() for row in chunk)
    return [hashlib.sha256(raw_bytes(row)).digest()[:_PRINT_BYTES] for row in rows]


def fingerprints(data: Held) -> str:
    """A short hash of each input, which a checkpoint keeps for the examples that it never saw."""
    return base64.b64encode(b"".join(_prints(data))).decode()


def recognised(data: Held, known: str) -> Tensor:
    """The rows of `data` that have these `fingerprints`, each print once and in their order."""
    places = defaultdict(list)
    for row, mark in reversed(list(enumerate(_prints(data)))):
        places[mark].append(row)
    packed = base64.b64decode(known)
    marks = (packed[i : i + _PRINT_BYTES] for i in range(0, len(packed), _PRINT_BYTES))
    return torch.tensor([places[m].pop() for m in marks if places[m]], dtype=torch.int64)


def count_of(known: str) -> int:
    return len(base64.b64decode(known)) // _PRINT_BYTES


def repeats(test: Held, train: Held) -> bool:
    """Whether most test inputs are training inputs, in data where chance would not explain it."""
    seen = set(_prints(train))
    return len(seen) > 0.9 * len(train) and 2 * sum(m in seen for m in _prints(test)) > len(test)
