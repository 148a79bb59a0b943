"""A trained model as the command line names it, and measuring it once for each identity."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from os.path import relpath
from pathlib import Path

import torch
from torch import nn

from defend import plugins
from defend.audit.evaluate import METHOD, evaluate
from defend.data.held import Held
from defend.recipe.choices import attack_function
from defend.recipe.job import Evaluation
from defend.recipe.tables import number
from defend.reporting.record import record_of
from defend.storage import checkpoint, loading
from defend.storage.card import Card
from defend.storage.files import Record, read_json
from defend.storage.identity import Facts, Identity, described, layers_digest, weights_digest
from defend.storage.layout import MODEL


def numbers(text: str | None, name: str) -> list[float] | None:
    """`0.5,0.4,0.4`, with or without brackets."""
    return None if text is None else [number(n, name) for n in text.strip("[]()").split(",")]


@dataclass(frozen=True)
class ModelChoice:
    """A model as the command line names it."""

    source: str
    weights: str | None = None
    mean: str | None = None
    std: str | None = None
    options: Facts = field(default_factory=dict)  # a factory's arguments

    def each(self) -> list[ModelChoice]:
        """One for each model, where a folder holds several."""
        key = "weights" if checkpoint.is_code(self.source) else "source"
        files = checkpoint.locate_all(named) if (named := getattr(self, key)) else []
        return [replace(self, **{key: str(file)}) for file in files] if len(files) > 1 else [self]  # type: ignore[arg-type]

    def read(self) -> tuple[nn.Module, Card]:
        mean, std = numbers(self.mean, "--mean"), numbers(self.std, "--std")
        return loading.read_trained(self.source, self.weights, mean, std, self.options)

    @property
    def file(self) -> Path | None:
        source = self.weights if checkpoint.is_code(self.source) else self.source
        return checkpoint.locate(source).resolve() if source else None

    @property
    def name(self) -> str:
        if self.file is None:
            return self.source.rpartition(":")[2]
        return self.file.parent.name if self.file.name == MODEL else self.file.stem


def relative(path: Path | None, out: Path) -> str | None:
    """The path as seen from `out`, so that both can move together; whole if on another drive."""
    if path is None:
        return None
    try:
        return Path(relpath(path, out.resolve())).as_posix()
    except ValueError:
        return path.as_posix()


def code_of(model: nn.Module, card: Card) -> Facts:
    """Digests of the code that builds a model. A built-in one has none."""
    if ":" not in card.model.name:
        return {}
    return plugins.digests(card.model.name) | {"layers": layers_digest(model)}


@dataclass(frozen=True)
class Measurement:
    """One model on one test set, measured in one way."""

    model: nn.Module
    card: Card
    test: Held
    how: Evaluation
    device: str | torch.device | None

    @cached_property
    def key(self) -> str:
        """All that decides the figures, but for the user's own attacks."""
        blueprint, how = (
            self.card.model,
            replace(self.how, n=min(self.how.n, len(self.test)), attacks=()),
        )
        digests = {"weights": weights_digest(self.model), "test": self.test.digest}
        facts = {
            "model": [Path(blueprint.name).name, blueprint.options],
            "bounds": self.card.bounds,
            "evaluate": asdict(how) | {"method": METHOD},
            "sha256": code_of(self.model, self.card) | digests,
        }
        return Identity(facts).key

    @cached_property
    def attacks_key(self) -> str:
        return Identity({"attacks": described(self.how.attacks), "sha256": self.how.digests}).key

    def stored(self, files: Iterable[Path]) -> Record | None:
        """The first of these files that holds this very measurement."""
        keys, records = [self.key, self.attacks_key], map(read_json, filter(Path.exists, files))
        return next((record for record in records if record.get("identity") == keys), None)

    def take(self) -> Record:
        how: Facts = vars(self.how) | {"bounds": self.card.bounds, "progress": True}
        how["attacks"] = [*map(attack_function, how["attacks"])]
        report = evaluate(self.model, self.test, device=self.device, **how)
        facts = {"identity": [self.key, self.attacks_key], "test_sha256": self.test.digest}
        return facts | {"class_names": self.card.class_names} | record_of(report)
