"""`defend runs` on 500 finished runs, and what keeping the pages current adds to training."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.common import header, row, timed
from defend.commands import live
from defend.commands.train import train_recipe
from defend.recipe.recipe import read_recipe
from defend.storage.files import read_json

RUNS = 500


def train_fast(out: Path) -> tuple[float, float]:
    """The seconds that `defend train fast` takes, and those spent on the live pages."""
    spent = []

    def clocked(work):
        return lambda *given, **named: spent.append(timed(work, *given, **named)[0])

    with (
        patch.object(live, "_update_indexes", clocked(live._update_indexes)),
        patch.object(live.Live, "write_report", clocked(live.Live.write_report)),
        patch("defend.commands.train.show"),
    ):
        start = time.perf_counter()
        train_recipe(read_recipe("fast"), "defend train fast", out, None, ())
        return time.perf_counter() - start, sum(spent)


def main() -> None:
    os.environ["WANDB_MODE"] = "disabled"
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        command = [sys.executable, "-m", "defend", "runs", name]
        runs = partial(timed, subprocess.run, command, check=True, capture_output=True)
        runs()
        seconds, pages = train_fast(root / "fast")
        header("work", "seconds")
        row("`defend train fast`", f"{seconds:.0f}")
        row(
            "of that, training",
            f"{read_json(root / 'fast/results.json')['runs'][0]['train_seconds']:.0f}",
        )
        row("of that, the live pages", f"{pages:.2f} ({pages / seconds:.2%})")
        for copy in range(1, RUNS):
            shutil.copytree(root / "fast", root / str(copy), copy_function=os.link)
        row(f"`defend runs` on {RUNS} such runs, the first time", f"{runs()[0]:.2f}")
        row("again", f"{runs()[0]:.2f}")
        update = timed(live.Live(root / "fast").update)[0]
        row(f"one update of the pages beside {RUNS} runs", f"{update:.2f}")


if __name__ == "__main__":
    main()
