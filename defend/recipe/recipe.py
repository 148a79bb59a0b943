"""A recipe file, resolved into jobs and claims."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from defend import catalog, plugins
from defend.data.sources import data_name
from defend.errors import DefendError, require, unknown
from defend.models.architectures import ARCHITECTURES
from defend.papers.claims import Claim
from defend.papers.measures import MEASURES
from defend.recipe import tables
from defend.recipe.job import DataChoice, Evaluation, Job, Origin, label
from defend.recipe.tables import Table, checked, choice
from defend.threats.budgets import sweep_sizes, threat_of
from defend.training.objectives import OBJECTIVES
from defend.training.settings import Settings


@dataclass(frozen=True)
class _Layout:
    """The top level of a recipe file."""

    description: str = ""
    departures: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (0,)
    data: Table | None = None
    model: Table | None = None
    objective: Table | None = None
    train: Table | None = None
    evaluate: Table | None = None
    variants: dict[str, Table] | None = None
    claims: tuple[Table, ...] = ()


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    jobs: tuple[Job, ...]
    claims: tuple[Claim, ...]
    departures: tuple[str, ...]

    def part(self, variants: Sequence[str]) -> list[Job]:
        """The jobs of these variants and of those that they start from; all, if none is named."""
        known = {job.name for job in self.jobs}
        wanted = set(variants or known)
        for name in wanted - known:
            raise unknown("variant", name, known)
        for job in reversed(self.jobs):
            if job.name in wanted and job.origin.start:
                wanted.add(job.origin.start)
        return [job for job in self.jobs if job.name in wanted]


def _model(table: Table) -> tuple[str, Table, Origin]:
    common = {field.name for field in fields(Origin)}
    origin = Origin(**checked({k: v for k, v in table.items() if k in common}, Origin, "model"))
    rest = {"name": "lenet"} | {key: value for key, value in table.items() if key not in common}
    name = str(rest["name"])
    if ":" not in name:
        return *choice(rest, "model", ARCHITECTURES, skip=2), origin
    del rest["name"]
    for key in () if plugins.is_plugin(name) else rest:
        raise unknown("key", f"model.{key}", (f"model.{known}" for known in common))
    return plugins.absolute(name), rest, origin


def _jobs(name: str, table: Table) -> list[Job]:
    layout = _Layout(**checked(table, _Layout, ""))
    seeds = layout.seeds
    require(
        seeds and len(set(seeds)) == len(seeds) and all(0 <= seed < 2**63 for seed in seeds),
        f"seeds must list different numbers from 0 up, not {list(seeds)}.",
    )
    data = DataChoice(**checked(layout.data, DataChoice, "data"))
    require("bounds" not in (layout.objective or {}), "Set data.bounds, not objective.bounds.")
    chosen = {"name": "goodfellow"} | (layout.objective or {})
    kind, arguments = choice(chosen, "objective", OBJECTIVES)
    arguments["bounds"] = data.bounds
    objective = OBJECTIVES[kind](**arguments)
    train = Settings(**checked(layout.train, Settings, "train"))
    evaluate = Evaluation(**checked(layout.evaluate, Evaluation, "evaluate"))
    require(data.validation != 0 or not train.select, "train.select needs data.validation above 0.")
    model = _model(layout.model or {})
    jobs = [Job(name, seed, data, *model, objective, train, evaluate) for seed in seeds]
    sweep_sizes(threat_of(jobs[0].eps, data.bounds), evaluate.epsilons)
    return jobs


def _variants(base: Table, variants: dict[str, Table], overrides: Table) -> list[Job]:
    jobs: list[Job] = []
    for name, variant in variants.items():
        require(
            re.fullmatch(r"\w[\w.+-]{0,99}", name),
            f"Variant {name!r} names a folder, so use only letters, digits and . + - _ in it.",
        )
        if "variants" in base and name not in base["variants"]:
            raise unknown("variant", name, base["variants"])
        try:
            jobs += _jobs(name, tables.merged(tables.merged(base, variant), overrides))
        except DefendError as error:
            raise DefendError(f"In variant {name!r}: {error}") from error
    return jobs


def _claim(table: Table, variants: set[str]) -> Claim:
    only = {"variant": next(iter(variants))} if len(variants) == 1 else {}
    claim = Claim(**checked(only | table, Claim, "claims"))
    for name in set(claim.variants) - variants:
        raise unknown(f"variant in claim {claim.name!r}:", name, variants)
    name, options = choice(claim.measure, "measure", MEASURES, skip=1)
    return replace(claim, measure={"name": name, **options})


def _resolve_data(table: Table) -> None:
    """Replace what the user typed for data by its `data_name`, also in the variants."""
    data, variants = table.get("data"), table.get("variants")
    for key in ("name", "test") if isinstance(data, dict) else ():
        if isinstance(typed := table["data"].get(key), str):
            table["data"][key] = data_name(typed)
    for variant in variants.values() if isinstance(variants, dict) else ():
        if isinstance(variant, dict):
            _resolve_data(variant)


def read_recipe(
    source: str, assignments: Sequence[str] = (), shipped: Mapping[str, Path] | None = None
) -> Recipe:
    """A shipped recipe or a TOML file. `KEY=VALUE` assignments win over it and its variants."""
    shipped = shipped or catalog.recipes()
    own = Path(source).expanduser()
    path = own if own.is_file() else shipped.get(source, own)
    if not path.is_file():
        raise unknown("recipe or file", source, shipped)
    base, overrides = tables.read(path), tables.overrides(assignments)
    require(base, f"{path} is empty: it sets nothing.")
    for typed in (base, overrides) if path == own else (overrides,):
        _resolve_data(typed)
    whole = tables.merged(base, overrides)
    layout = _Layout(**checked(whole, _Layout, ""))
    jobs = (
        _variants(base, layout.variants, overrides) if layout.variants else _jobs(path.stem, whole)
    )
    earlier: set[str] = set()
    for job in jobs:
        start = job.origin.start
        require(
            not start or label(start, job.seed) in earlier,
            f"{job.label} starts from {start!r}, which is not an earlier variant with that seed.",
        )
        earlier.add(job.label)
    claims = tuple(_claim(claim, {job.name for job in jobs}) for claim in layout.claims)
    changed = [f"Overridden: {' '.join(assignments)}."] if assignments and claims else []
    return Recipe(
        path.stem, layout.description, tuple(jobs), claims, (*layout.departures, *changed)
    )
