"""A recipe, resolved into one job for each variant and seed."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from defend import catalog
from defend.attacks.geometry import check_eps
from defend.data.sources import NAMES
from defend.errors import DefendError, look_up, require, unknown
from defend.evaluation.audit import Effort
from defend.evaluation.evaluate import DEFAULT_EPS
from defend.experiment import tables
from defend.experiment.tables import Table, checked
from defend.models.architectures import ARCHITECTURES
from defend.training.objectives import OBJECTIVES, Objective
from defend.training.settings import Settings


@dataclass(frozen=True)
class DataChoice:
    name: str = "mnist"
    validation: int = 5000  # training examples that are held out

    def __post_init__(self) -> None:
        require(self.validation >= 0, "data.validation must be at least 0.")


@dataclass(frozen=True)
class Evaluation:
    eps: float | None = None
    n: int = 1000
    effort: Effort = "default"

    def __post_init__(self) -> None:
        require(self.n >= 1, f"n must be at least 1, not {self.n}.")


@dataclass(frozen=True)
class _Layout:
    """The top level of a recipe file."""

    description: str = ""
    seeds: tuple[int, ...] = (0,)
    data: Table | None = None
    model: Table | None = None
    objective: Table | None = None
    train: Table | None = None
    evaluate: Table | None = None
    variants: dict[str, Table] | None = None


@dataclass(frozen=True)
class Job:
    """One model to train and evaluate."""

    name: str
    seed: int
    data: DataChoice
    model: str
    model_options: Table
    objective: Objective
    train: Settings
    evaluate: Evaluation

    @property
    def label(self) -> str:
        return f"{self.name}-seed{self.seed}"

    @property
    def eps(self) -> float:
        """The budget to evaluate at."""
        return (
            (self.objective.eps or DEFAULT_EPS) if self.evaluate.eps is None else self.evaluate.eps
        )

    def resolved(self) -> Table:
        """Every setting, defaults included, under the keys that a recipe uses."""
        objective = next(name for name, kind in OBJECTIVES.items() if kind is type(self.objective))
        return {
            "variant": self.name,
            "seed": self.seed,
            "data": asdict(self.data),
            "model": {"name": self.model, **self.model_options},
            "objective": {"name": objective, **asdict(self.objective)},
            "train": asdict(self.train),
            "evaluate": asdict(self.evaluate) | {"eps": self.eps},
        }


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    jobs: tuple[Job, ...]


def data_name(source: str) -> str:
    """A built-in name as it is; a path made absolute, so that it means one thing everywhere."""
    path = Path(source).expanduser()
    return str(path.resolve()) if source not in NAMES and path.exists() else source


def _named(table: Table) -> Table:
    """`data = "mnist"` is short for `data.name = "mnist"`; so too for the model and objective."""
    short = [key for key in ("data", "model", "objective") if isinstance(table.get(key), str)]
    return table | {key: {"name": table[key]} for key in short}


def _choice(
    table: Table | None, where: str, default: str, known: dict[str, Any], skip: int
) -> tuple[str, Table]:
    options = dict(table or {})
    name = str(options.pop("name", default))
    return name, checked(options, look_up(where, name, known), where, skip)


def _jobs(name: str, table: Table) -> list[Job]:
    layout = _Layout(**checked(table, _Layout, ""))
    seeds = layout.seeds
    require(
        seeds and len(set(seeds)) == len(seeds) and all(0 <= seed < 2**63 for seed in seeds),
        f"seeds must list different numbers from 0 up, not {list(seeds)}.",
    )
    data = DataChoice(**checked(layout.data, DataChoice, "data"))
    data = DataChoice(data_name(data.name), data.validation)
    model, options = _choice(layout.model, "model", "lenet", ARCHITECTURES, skip=2)
    kind, arguments = _choice(layout.objective, "objective", "goodfellow", OBJECTIVES, skip=0)
    objective = OBJECTIVES[kind](**arguments)
    train = Settings(**checked(layout.train, Settings, "train"))
    evaluate = Evaluation(**checked(layout.evaluate, Evaluation, "evaluate"))
    check_eps(evaluate.eps or 0, objective.bounds)
    require(data.validation or not train.select, "train.select needs data.validation above 0.")
    return [Job(name, seed, data, model, options, objective, train, evaluate) for seed in seeds]


def read_recipe(source: str, assignments: Iterable[str] = ()) -> Recipe:
    """A shipped recipe or a TOML file. `KEY=VALUE` assignments win over it and its variants."""
    shipped = catalog.recipes()
    path = shipped.get(source, Path(source).expanduser())
    if not path.is_file():
        raise unknown("recipe or file", source, shipped)
    overrides = _named(tables.overrides(assignments))
    base = _named(tables.read(path))
    layout = _Layout(**checked(tables.merged(base, overrides), _Layout, ""))
    if not layout.variants:
        return Recipe(
            path.stem, layout.description, (*_jobs(path.stem, tables.merged(base, overrides)),)
        )
    jobs = []
    for name, variant in layout.variants.items():
        require(
            re.fullmatch(r"\w[\w.+-]{0,99}", name),
            f"Variant {name!r} names a folder, so use only letters, digits and . + - _ in it.",
        )
        if "variants" in base and name not in base["variants"]:
            raise unknown("variant", name, base["variants"])
        try:
            jobs += _jobs(name, tables.merged(tables.merged(base, _named(variant)), overrides))
        except DefendError as error:
            raise DefendError(f"In variant {name!r}: {error}") from error
    return Recipe(path.stem, layout.description, tuple(jobs))
