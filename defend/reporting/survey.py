"""What the output folders under one folder hold, read without torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from defend.errors import DefendError, printable, require
from defend.plugins import file_digest
from defend.reporting.summary import ACCURACIES, settings_of
from defend.storage import layout
from defend.storage.files import Record, read_header, read_json
from defend.threats.names import described, size_label

_MALFORMED = (KeyError, TypeError, AttributeError, IndexError, ValueError)


@dataclass
class Run:
    name: str
    seed: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    planned: int = 0  # epochs
    started: bool = False
    trained: bool = False
    epochs: list[Record] = field(default_factory=list)
    measured: Record | None = None  # see `_brief`
    damage: str | None = None  # why it cannot be read, or why its training failed
    failed: bool = False


@dataclass
class Experiment:
    folder: Path
    running: bool
    runs: list[Run]
    changed: float  # when one of its files was last written

    @cached_property
    def _paces(self) -> dict[str | None, tuple[float | None, float | None]]:
        """Of each variant's seeds, and under None of all the runs."""
        circles: dict[str | None, list[Run]] = {None: self.runs}
        for run in self.runs:
            circles.setdefault(run.name, []).append(run)
        return {name: _pace(runs) for name, runs in circles.items()}

    def seconds_left(self, run: Run) -> float | None:
        """From the pace of the run itself, or else of its other seeds, or else of the others."""
        if run.measured or run.damage:
            return 0.0
        paces = zip(_pace([run]), self._paces[run.name], self._paces[None], strict=True)
        epoch, measuring = (next(filter(None, times), None) for times in paces)
        return epoch and epoch * epochs_left(run) + (measuring or 0)


def _pace(runs: list[Run]) -> tuple[float | None, float | None]:
    """The mean seconds of a recent epoch and of a measurement, where there was one."""
    epochs = [epoch["seconds"] for run in runs for epoch in run.epochs[-3:]]
    measuring = [run.measured["seconds"] for run in runs if run.measured]
    return fmean(epochs) if epochs else None, fmean(measuring) if measuring else None


def epochs_left(run: Run) -> int:
    return 0 if run.trained else max(0, run.planned - len(run.epochs))


def _brief(run: Record) -> Record:
    """The little of an evaluation that a list of runs shows."""
    # Format 1 has no `audited` figures, and knew only L∞.
    shares, threat = run.get("audited") or run["intervals"], run.get("threat", run["eps"])
    curves = {"fgsm": run.get("audited_fgsm", run["fgsm"]), "worst_case": run["worst_case"]}
    return {
        "name": str(run.get("method", run["name"])),
        "seed": run["seed"],
        "budget": described(threat),
        "how": [described(threat), run["n"], run["effort"]],
        "axis": size_label(threat),
        "masking": bool(run["gradient_masking"]),
        "seconds": float(run.get("evaluate_seconds") or 0),
        "accuracy": {name: float(shares[name]["value"]) for name in ACCURACIES if shares.get(name)},
        "curves": {
            name: [(float(x), float(y)) for x, y in zip(c["epsilons"], c["accuracy"], strict=True)]
            for name, c in curves.items()
        },
    }


def _epochs(record: Record) -> list[Record]:
    keys = ("epoch", "seconds", "loss", "robust_accuracy")
    return [{k: float(e[k]) for k in keys if e[k] is not None} for e in record["epochs"]]


def saved_epochs(folder: Path) -> list[Record]:
    """The epochs that a run has finished so far, as its state of training holds them."""
    state = folder / layout.STATE
    return list((read_header(state) or {}).get("epochs", ())) if state.exists() else []


class Survey:
    """Reads a file only if it changed since it was put in `known`, which is plain JSON."""

    def __init__(self, known: Record) -> None:
        self._earlier, self.known, self._changed = known, Record(), 0.0

    def _read(self, path: Path, read: Callable[[Path], Any]) -> Any:
        """What `read` makes of the file, or None if there is no such file."""
        try:
            facts = path.stat()
        except FileNotFoundError:
            return None
        stamp, entry = [facts.st_mtime_ns, facts.st_size], self._earlier.get(str(path))
        try:
            entry = entry if entry and entry[0] == stamp else [stamp, read(path)]
        except DefendError:
            raise
        except _MALFORMED as error:
            raise DefendError(f"{path} lacks part of what defend wrote in it.") from error
        self.known[str(path)], self._changed = entry, max(self._changed, facts.st_mtime)
        return entry[1]

    def _fill(self, run: Run, folder: Path) -> None:
        run.started = self._read(folder / layout.RECIPE, lambda p: bool(read_json(p))) is not None
        epochs = self._read(folder / layout.HISTORY, lambda path: _epochs(read_json(path)))
        if epochs is None:
            run.damage = self._read(folder / layout.FAILURE, lambda p: str(read_json(p)["reason"]))
            run.failed = run.damage is not None
            run.epochs = (
                self._read(folder / layout.STATE, lambda p: _epochs(read_header(p) or {})) or []
            )
            return
        whole = self._read(folder / layout.MODEL, lambda path: read_header(path) is not None)
        require(whole, f"{folder} has lost its {layout.MODEL}.")
        run.trained, run.epochs = True, epochs
        run.measured = self._read(
            folder / layout.EVALUATION, lambda p: _brief(read_json(p, floats=str))
        )

    def _trained(self, folder: Path, run: Run) -> Run:
        try:
            self._fill(run, folder)
        except (DefendError, OSError) as error:
            run.damage = str(error)
        return run

    def _runs(self, folder: Path) -> list[Run]:
        manifest = self._read(folder / layout.MANIFEST, _manifest)
        require(manifest is not None, f"{folder} has lost its {layout.MANIFEST}.")
        results, parts = folder / layout.RESULTS, manifest["parts"]
        if manifest["trains"]:
            # Each run's own folder holds its figures, so this large file is only checked.
            ours = manifest["results"]
            self._read(results, lambda path: file_digest(path) in ours or bool(read_json(path)))
            return _alike(
                [self._trained(folder / name, Run(*facts)) for name, facts in parts.items()]
            )
        briefs = self._read(
            results, lambda path: [*map(_brief, read_json(path, floats=str)["runs"])]
        )
        if not briefs:
            return [Run(folder.name, started=True, trained=True)]
        return [Run(b["name"], b["seed"], started=True, trained=True, measured=b) for b in briefs]

    def experiment(self, folder: Path, *, running: bool | None = None) -> Experiment:
        """A folder that cannot be read gives one run, which holds the reason.

        Unless `running` is given, the folder's lock tells, and is tried only if work is left.
        """
        self._changed = 0.0
        try:
            runs = self._runs(folder)
        except (DefendError, OSError) as error:
            runs = [Run(folder.name, damage=str(error))]
        if running is None:
            running = not all(run.measured for run in runs) and layout.in_use(folder)
        return Experiment(folder, running, runs, self._changed or time.time())


def _alike(runs: list[Run]) -> list[Run]:
    """While seeds are being measured in a new way, those that are not yet count as unmeasured."""
    first: Record = {}
    for run in runs:
        if run.measured and run.measured["how"] != first.setdefault(run.name, run.measured["how"]):
            run.measured = None
    return runs


def _manifest(path: Path) -> Record:
    parts = read_json(path)
    written = parts.pop(layout.WRITTEN, {})
    trains = any("train" in facts for facts in parts.values())
    for label, facts in parts.items() if trains else ():
        settings, epochs = printable(settings_of(facts)), int(facts["train"]["epochs"])
        parts[label] = [str(facts["variant"]), int(facts["seed"]), settings, epochs]
    results = written.get(layout.RESULTS, []) if isinstance(written, dict) else []
    return {"parts": parts, "trains": trains, "results": results}
