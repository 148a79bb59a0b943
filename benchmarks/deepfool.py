"""DeepFool's time and median distance, beside adv-lib and Foolbox. A failure counts as infinite."""

import math
import signal
from collections.abc import Callable
from functools import partial

import foolbox
from torch import Tensor, nn

import defend
from benchmarks.common import DEVICE, cases, fastest, header, in_batches, right, row, timed
from defend.data.held import Batch

from adv_lib.attacks import ddn, df, sdf  # isort: skip (after `common`, which stands in for visdom)

Attack = Callable[[Tensor, Tensor], Tensor]
PATIENCE = 20  # seconds for a peer that is compared on distance alone


def _give_up(*_: object) -> None:
    raise TimeoutError


def outcome(model: nn.Module, data: Batch, found: Tensor, norm: float) -> str:
    x, y = data
    distance = (found - x).flatten(1).norm(norm, 1).masked_fill(right(model, found, y), math.inf)
    return f"{distance.median():.3f}, {distance.isfinite().float().mean():.0%}"


def others(model: nn.Module, norm: float) -> dict[str, Attack]:
    if norm == 2:
        return {"SuperDeepFool": partial(sdf, model), "DDN-100": partial(ddn, model, levels=None)}
    wrapped, attack = (
        foolbox.PyTorchModel(model, (0, 1), DEVICE),
        foolbox.attacks.LinfDeepFoolAttack(),
    )
    return {"Foolbox": partial(attack.run, wrapped)}


def main() -> None:
    signal.signal(signal.SIGALRM, _give_up)
    header(
        "model",
        "images",
        "norm",
        "defend",
        "adv-lib DeepFool",
        "median, fooled: defend",
        "adv-lib DeepFool",
        "others",
    )
    sizes = {"mlp": 1000, "natural": 400, "masked": 100, "pgd": 300, "trades": 100}
    for name, model, (x, y) in cases(sizes):
        correct = right(model, x, y)
        data = x[correct], y[correct]
        for norm in (2, math.inf):
            ours, found = fastest(
                [timed(defend.deepfool, model, *data, norm=norm) for _ in range(2)]
            )
            batches = {min(size, len(x)) for size in (100, 1000)}
            peer = partial(df, model, norm=norm)
            theirs, points = fastest([timed(in_batches, peer, data, size) for size in batches])
            rest = []
            for title, attack in others(model, norm).items():
                signal.alarm(PATIENCE)
                try:
                    rest.append(
                        f"{title} {outcome(model, data, in_batches(attack, data, 200), norm)}"
                    )
                except TimeoutError:
                    rest.append(f"{title} unfinished after {PATIENCE} s")
                signal.alarm(0)
            row(
                *(name, len(data[0]), "L2" if norm == 2 else "L∞"),
                *(f"{ours:.2f} s", f"{theirs:.2f} s ({theirs / ours:.1f}×)"),
                *(outcome(model, data, p, norm) for p in (found.adversarial, points)),
                "; ".join(rest),
            )


if __name__ == "__main__":
    main()
