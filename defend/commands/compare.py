"""`defend compare`: models side by side, on the same images at the same ε."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path
from statistics import mode

import torch
from torch import Tensor, nn

from defend.attacks.geometry import check_eps
from defend.audit.cascade import Effort
from defend.audit.evaluate import DEFAULT_EPS
from defend.audit.statistics import holm, mcnemar
from defend.audit.transfer import transfer
from defend.backends.device import choose_device
from defend.commands.evaluate import ModelChoice, relative
from defend.commands.output import measure, save, show
from defend.data.examples import Batch, spread
from defend.errors import require
from defend.models import factories
from defend.recipe.inputs import digest, file_digest, test_set
from defend.recipe.job import Evaluation, data_name
from defend.reporting.record import Record, with_hits
from defend.storage import checkpoint
from defend.storage.checkpoint import Card
from defend.storage.files import read_json, write_json
from defend.storage.folder import EVALUATION, RESULTS, claim, default_folder

_MOST_MODELS = 100


@dataclass(frozen=True)
class _Entry:
    model: nn.Module
    card: Card
    file: Path | None
    stored: Record  # its last evaluation, or only its name
    family: str  # the same for models that differ in nothing but their seed
    folder: str


def _stored(source: str) -> Iterator[tuple[Path | None, Record]]:
    """The weights that a source stands for, each with what was measured on them."""
    if checkpoint.is_code(source):
        yield None, {"model": {"name": source}, "name": ModelChoice(source).name}
    elif (Path(source) / RESULTS).is_file() and not any(Path(source).glob(f"*/{EVALUATION}")):
        runs = read_json(Path(source) / RESULTS).get("runs", [])
        require(runs, f"{source} holds no evaluated model.")
        for run in runs:
            yield run["checkpoint"] and (Path(source) / run["checkpoint"]).resolve(), run
    else:
        for file in checkpoint.locate_all(source):
            beside = file.with_name(EVALUATION)
            named = {"name": ModelChoice(str(file)).name}
            yield file.resolve(), read_json(beside) if beside.exists() else named


def _entry(source: str, file: Path | None, stored: Record, trusted: Sequence[str]) -> _Entry:
    card = file and checkpoint.card_in(checkpoint.locate(file))
    made = stored.get("model", {})
    name = card.model.name if card else str(made.get("name", ""))
    if factories.is_factory(name) and name != source:
        # By its last part, since the file may have moved.
        named = [own for own in trusted if Path(own).name == Path(name).name]
        require(named, f"{source} needs the code {name!r}. If you trust it, give it as --factory.")
        name = named[0]
    if checkpoint.is_code(name):
        model, card = checkpoint.read(
            name, file, *(None if card else made.get(k) for k in ("mean", "std"))
        )
    else:
        model, card = checkpoint.read(file or source)
    recipe = file and file.with_name("recipe.json")
    settings = (
        read_json(recipe) | {"seed": None} if recipe and recipe.exists() else str(file or name)
    )
    card = replace(card, data=card.data or stored.get("data"))
    return _Entry(model, card, file, stored, json.dumps(settings), Path(source).resolve().name)


def _names(entries: list[_Entry]) -> list[str]:
    """Each variant's own name, after that of its folder where another variant shares it."""
    families = {entry.family: entry for entry in reversed(entries)}
    shared = Counter(entry.stored["name"] for entry in families.values())
    names: dict[str, str] = {}
    for family, entry in reversed(families.items()):
        name = entry.stored["name"]
        name = name if shared[name] == 1 or entry.folder == name else f"{entry.folder}/{name}"
        names[family] = f"{name} ({len(names) + 1})" if name in names.values() else name
    return [names[entry.family] for entry in entries]


def _common_sets(entries: list[_Entry], data: str | None) -> tuple[str, list[Batch]]:
    """The same test images for every model, none of which any of them was trained on."""
    data = data or next((entry.card.data for entry in entries if entry.card.data), None)
    data = data and data_name(data)
    held_out = any(entry.card.held_out and entry.card.data == data for entry in entries)
    sets: dict[object, Batch] = {}
    keys = [(e.card.model.shape or id(e), e.card.bounds, e.card.classes) for e in entries]
    for key, entry in zip(keys, entries, strict=True):
        if key not in sets:
            card = replace(entry.card, data=data, held_out=held_out)
            _, sets[key] = test_set(entry.model, card, data)
    require(
        len({digest(test) for test in sets.values()}) == len({key[1:] for key in keys}) == 1,
        "These models do not take the same inputs and classes, so they cannot be compared.",
    )
    return str(data), [sets[key] for key in keys]


def _record(entry: _Entry, test: Batch, how: Evaluation, out: Path) -> Record:
    """The stored evaluation if it was made in just this way; otherwise a new one."""
    weights = entry.file and file_digest(entry.file)
    wanted = asdict(how) | {"test_sha256": digest(test), "weights_sha256": weights}
    kept = out / "measured" / f"{weights}.json"
    for stored in entry.stored, read_json(kept) if weights and kept.exists() else {}:
        if all(stored.get(key) == value for key, value in wanted.items()):
            return entry.stored | stored | {"measured_again": stored is not entry.stored}
    measured = measure(entry.model, test, how, entry.card.bounds) | {"weights_sha256": weights}
    write_json(kept, measured)
    return entry.stored | measured | {"measured_again": True}


def _differences(survived: Tensor) -> list[Record]:
    pairs = list(combinations(range(len(survived)), 2))
    counts = [[int((survived[a] & ~survived[b]).sum()) for a, b in (p, p[::-1])] for p in pairs]
    chances = [mcnemar(*count) for count in counts]
    return [
        {"runs": pair, "only_survived": count, "p": p, "significant": adjusted < 0.05}
        for pair, count, p, adjusted in zip(pairs, counts, chances, holm(chances), strict=True)
    ]


def compare(
    sources: Sequence[str],
    trusted: Sequence[str],
    data: str | None,
    eps: float | None,
    n: int | None,
    effort: Effort | None,
    out: Path | None,
    device: str | None,
) -> None:
    """By default on the first model's test data, at the largest ε that any was trained for."""
    found = {
        file or source: (source, file, run) for source in sources for file, run in _stored(source)
    }
    require(len(found) <= _MOST_MODELS, f"Give at most {_MOST_MODELS} models, not {len(found)}.")
    entries = [_entry(*each, trusted) for each in found.values()]
    for entry in entries:
        entry.model.to(choose_device(device))
    data, tests = _common_sets(entries, data)
    bounds, y = entries[0].card.bounds, tests[0][1]
    if eps is None:
        eps = max(entry.stored.get("eps") or entry.card.eps or DEFAULT_EPS for entry in entries)
    check_eps(eps, bounds)
    n = mode(entry.stored.get("n", Evaluation.n) for entry in entries) if n is None else n
    effort = effort or mode(entry.stored.get("effort", Evaluation.effort) for entry in entries)
    how = Evaluation(eps, min(n, len(y)), effort)
    models = [file_digest(e.file) if e.file else e.card.model.name for e in entries]
    settings = {"models": models, "test": digest(tests[0]), **asdict(how)}
    out = out or default_folder("compare", settings)
    with claim(out, {"comparison": settings}):
        runs: list[Record] = [
            {"seed": None, "train_seconds": None}
            | _record(entry, test, how, out)
            | {"name": name, "data": data, "checkpoint": relative(entry.file, out)}
            for entry, name, test in zip(entries, _names(entries), tests, strict=True)
        ]
        rows = spread(len(y), how.n)
        inputs = [x[rows] for x, _ in tests]
        right = transfer([entry.model for entry in entries], inputs, y[rows], eps, bounds)
        # An example from another model is an attack too, so its hits count.
        runs = [with_hits(run, "transfer", ~right[:, i].all(0)) for i, run in enumerate(runs)]
        order = sorted(
            range(len(runs)),
            key=lambda i: (-runs[i]["robust_accuracy"], -runs[i]["clean_accuracy"]),
        )
        runs = [runs[i] for i in order]
        survived = torch.tensor([[not by for by in run["images"]["broken_by"]] for run in runs])
        matrix = right[order][:, order].double().mean(2).tolist()
        comparison = {"transfer": matrix, "differences": _differences(survived)}
        description = f"Every model on the same {how.n} images, at ε = {eps:.4g}."
        show(out, save(out, "Comparison", description, runs, comparison=comparison))
