"""`defend compare`: models side by side, on the same images at the same ε."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import mode

import pydantic
import torch
from torch import nn

from defend import catalog, plugins
from defend.audit.plans import Effort
from defend.commands.live import followed
from defend.commands.output import FILES, publish_results, show
from defend.commands.ranking import MOST_MODELS, ranked
from defend.commands.subject import Measurement, ModelChoice, relative
from defend.data.held import Held
from defend.data.sources import data_name
from defend.errors import DefendError, require
from defend.plugins import file_digest
from defend.recipe.job import Evaluation
from defend.recipe.testing import ReadingChoice, test_sets
from defend.storage import checkpoint, loading
from defend.storage.card import Card
from defend.storage.files import Record, read_json, write_json
from defend.storage.folder import default_folder
from defend.storage.identity import Identity
from defend.storage.layout import EVALUATION, MANIFEST, MODEL, RECIPE, RESULTS, experiments_under
from defend.threats.budgets import Budget, threat_of, usual_budget, widest


@dataclass(frozen=True)
class _Entry:
    model: nn.Module
    card: Card
    file: Path | None
    stored: Record  # its last evaluation, or only its name
    family: str  # the same for models that differ in nothing but their seed
    folder: str

    @property
    def name(self) -> str:
        return str(self.stored.get("method", self.stored["name"]))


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


def _within(source: str) -> Iterator[tuple[str, Path | None, Record]]:
    """A source's models. A parent folder stands for those trained or evaluated under it."""
    folder = Path(source).expanduser()
    own = (MANIFEST, RESULTS, MODEL, f"*/{MODEL}")
    if (
        source in catalog.checkpoints()
        or not folder.is_dir()
        or any(any(folder.glob(n)) for n in own)
    ):
        yield from ((source, file, run) for file, run in _stored(source))
        return
    experiments, seen = list(experiments_under(folder)), set[Path | None]([None])
    trained = [each for each in experiments if any(each.glob(f"*/{MODEL}"))]
    others = [each for each in experiments if each not in trained and (each / RESULTS).exists()]
    for each in trained + others:
        for file, run in _stored(str(each)) if each in trained or _evaluated(each) else ():
            if file not in seen:
                seen.add(file)
                yield str(each), file, run
    require(len(seen) > 1, f"{folder} holds no trained model, at any depth.")


def _evaluated(folder: Path) -> bool:
    return "evaluation" in read_json(folder / MANIFEST)


def _trusted(source: str, name: str, trusted: Sequence[str]) -> str:
    """The factory that the user gave for `name`: that very one, or else one that has moved."""
    same = [own for own in trusted if plugins.absolute(own) == plugins.absolute(name)]
    named = same[:1] or [own for own in trusted if Path(own).name == Path(name).name]
    require(named, f"{source} needs the code {name!r}. If you trust it, give it as --factory.")
    require(len(named) == 1, f"{source} needs {name!r}, which could be {' or '.join(named)}.")
    return named[0]


def _entry(source: str, file: Path | None, stored: Record, trusted: Sequence[str]) -> _Entry:
    """The model as it was last evaluated: by the same code, in the same bounds."""
    card = file and checkpoint.card_in(checkpoint.locate(file))
    made = stored.get("model", {})
    name = str(made.get("name") or (card and card.model.name) or "")
    if plugins.is_plugin(name) and name != source:
        name = _trusted(source, name, trusted)
    if checkpoint.is_code(name):
        mean, std = (None if card else made.get(key) for key in ("mean", "std"))
        model, card = loading.read_trained(name, file, mean, std, made.get("options"))
    else:
        model, card = loading.read(file or source)
    recipe = file and file.with_name(RECIPE)
    settings = read_json(recipe) | {"seed": None} if recipe and recipe.exists() else str(file)
    bounds, how = stored.get("bounds", card.bounds), stored.get("reading", {})
    reading = pydantic.TypeAdapter(ReadingChoice).validate_python(how)
    card = replace(
        card,
        data=card.data or stored.get("data"),
        bounds=bounds,
        reading=reading.over(card.reading),
    )
    family = json.dumps(
        [settings, card.model.name, card.model.mean, card.model.std, card.model.options]
    )
    return _Entry(model, card, file, stored, family, Path(source).resolve().name)


def _names(entries: list[_Entry]) -> list[str]:
    """Each variant's own name, after that of its folder where another variant shares it."""
    families = {entry.family: entry for entry in reversed(entries)}
    shared = Counter(entry.name for entry in families.values())
    names: dict[str, str] = {}
    for family, entry in reversed(families.items()):
        name = entry.name
        name = name if shared[name] == 1 or entry.folder == name else f"{entry.folder}/{name}"
        names[family] = f"{name} ({len(names) + 1})" if name in names.values() else name
    return [names[entry.family] for entry in entries]


def _record(entry: _Entry, wanted: Measurement, out: Path) -> Record:
    """The stored evaluation if it was made in just this way; otherwise a new one."""
    if entry.stored.get("identity", [None])[0] == (key := wanted.key):
        return entry.stored | {"measured_again": False}
    kept = out / "measured" / f"{key}.json"
    if (measured := wanted.stored([kept])) is None:
        write_json(kept, measured := wanted.take())
    weights = entry.file and file_digest(entry.file)
    return entry.stored | measured | {"weights_sha256": weights, "measured_again": True}


def _test_sets(
    entries: list[_Entry], models: list[tuple[nn.Module, Card]], data: str | None
) -> tuple[str, list[tuple[Held, Card]]]:
    """If one model does not fit the data, the error names it."""
    try:
        return test_sets(models, data)
    except DefendError:
        for entry, model in zip(entries, models, strict=True):
            try:
                test_sets([model], data or models[0][1].data)
            except DefendError as error:
                raise DefendError(f"{entry.file or entry.name}: {error}") from error
        raise


def compare(
    sources: Sequence[str],
    trusted: Sequence[str],
    data: str | None,
    reading: ReadingChoice,
    eps: Budget,
    n: int | None,
    effort: Effort | None,
    command: str,
    out: Path | None,
    device: str | None,
) -> None:
    """By default on the first model's test data, at the largest ε that any was trained for."""
    found = [each for source in sources for each in _within(source)]
    require(len(found) <= MOST_MODELS, f"Give at most {MOST_MODELS} models, not {len(found)}.")
    opened = (_entry(*each, trusted) for each in found)
    # A run that two folders hold is one model, and not two seeds.
    entries = list({(e.file and file_digest(e.file), e.family): e for e in opened}.values())
    models = [(e.model, replace(e.card, reading=reading.over(e.card.reading))) for e in entries]
    data, sets = _test_sets(entries, models, data and data_name(data))
    test, bounds = sets[0][0], sets[0][1].bounds
    require(
        len({(own.digest, of.bounds, of.classes) for own, of in sets}) == 1,
        "These models do not take the same inputs and classes, so they cannot be compared.",
    )
    if eps is None:
        own = [e.stored.get("threat") or e.stored.get("eps") or e.card.eps for e in entries]
        eps = widest(filter(None, own)) if any(own) else usual_budget(bounds)
    threat = threat_of(eps, bounds)
    n = mode(entry.stored.get("n", Evaluation.n) for entry in entries) if n is None else n
    effort = effort or mode(entry.stored.get("effort", Evaluation.effort) for entry in entries)
    how = Evaluation(threat.spec, min(n, len(test)), effort)
    wanted = [
        Measurement(e.model, of, own, how, device)
        for e, (own, of) in zip(entries, sets, strict=True)
    ]
    names = [file_digest(e.file) if e.file else e.card.model.name for e in entries]
    facts = {"models": names, "test": test.digest, **asdict(how)}
    parts = {"comparison": Identity(facts, frozenset(["epsilons", "attacks", "deepfool"]))}
    out = out or default_folder("compare", parts)
    with followed(out, parts, FILES):
        runs: list[Record] = [
            {"seed": None, "train_seconds": None}
            | _record(entry, measurement, out)
            | {"name": name, "method": name, "data": data, "checkpoint": relative(entry.file, out)}
            for entry, name, measurement in zip(entries, _names(entries), wanted, strict=True)
        ]
        rows = torch.tensor(runs[0]["images"]["index"])
        inputs, y = [own.inputs(rows) for own, _ in sets], test.labels
        results = ranked(runs, [entry.model for entry in entries], inputs, y[rows], threat, device)
        results["command"] = command
        publish_results(out, results)
        show(out, results)
