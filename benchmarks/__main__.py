"""Run the benchmarks in turn, on a GPU if there is one, and write runs/benchmarks/tables.md."""

import subprocess
import sys
from pathlib import Path

NAMES = ["training", "sweep", "deepfool", "audit", "odd", "imagenet", "memory", "width"]
NAMES += ["features", "dashboard", "accelerator"]
tables = Path("runs/benchmarks/tables.md")
tables.parent.mkdir(parents=True, exist_ok=True)
with tables.open("w", encoding="utf-8") as file:
    for name in NAMES:
        print(f"Running {name}")
        print(f"\n## {name}\n", file=file, flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], stdout=file, check=True)
print(f"Tables: {tables}")
