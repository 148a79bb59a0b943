"""A recipe file, resolved into jobs and claims."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from itertools import starmap
from pathlib import Path

from defend import catalog, plugins
from defend.claims.claim import Claim, Drawing, Models
from defend.data.sources import data_name
from defend.errors import DefendError, look_up, require, unknown
from defend.models.architectures import ARCHITECTURES
from defend.recipe import choices, grids, tables
from defend.recipe.job import DataChoice, Evaluation, Job, Origin, label
from defend.recipe.tables import Table, checked
from defend.threats.budgets import sweep_sizes, threat_of
from defend.training.settings import PLUGINS, Settings


@dataclass(frozen=True)
class _Layout:
    """The top level of a recipe file."""

    description: str = ""
    """One sentence, which the report shows."""
    departures: tuple[str, ...] = ()
    """How a reproduction differs from its paper, as sentences."""
    seeds: tuple[int, ...] = (0,)
    """Each variant is trained once with each of these."""
    data: Table | None = None
    model: Table | None = None
    objective: Table | None = None
    train: Table | None = None
    evaluate: Table | None = None
    variants: dict[str, Table] | None = None
    """Named tables, each of which is laid over the rest of the recipe."""
    grid: Table | None = None
    """Settings with lists of values. Every variant runs at each combination, up to 1,000."""
    shortens: str | None = None
    """In a variant: the variant that it is a shorter form of, and takes its settings from."""
    claims: tuple[Table, ...] = ()
    figures: tuple[Table, ...] = ()


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    jobs: tuple[Job, ...]
    claims: tuple[Claim, ...]
    drawings: tuple[Drawing, ...]
    departures: tuple[str, ...]
    altered: bool  # whether the command line changed what is trained, in more than its length

    def part(self, variants: Sequence[str], *, short: bool = False) -> list[Job]:
        """The jobs of these variants and of those that they start from.

        If none is named, these are all at full length. With `short`, a variant gives way to
        its shortened form.
        """
        known = {name for job in self.jobs for name in (job.name, job.variant)}
        wanted = set(variants or (job.variant for job in self.jobs if not job.shortens))
        shorter = {job.shortens: job.variant for job in self.jobs if short}
        wanted = {shorter.get(name, name) for name in wanted}
        for name in wanted - known:
            raise unknown("variant", name, known)
        wanted |= {job.name for job in self.jobs if job.variant in wanted}
        for job in reversed(self.jobs):
            if job.name in wanted and job.origin.start:
                wanted.add(job.origin.start)
        return [job for job in self.jobs if job.name in wanted]

    def on_weights(self, weights: str, variants: Sequence[str]) -> Recipe:
        """With one job, whose model is this file's and is not trained."""
        jobs = {
            job.name: job
            for job in reversed(self.part(variants))
            if not variants or job.name in variants
        }
        require(
            len(jobs) == 1, f"Say with --only which these weights are: {', '.join(sorted(jobs))}."
        )
        (job,) = jobs.values()
        origin, data = (
            replace(job.origin, weights=weights, start=None),
            replace(job.data, attack=None),
        )
        given = replace(job, origin=origin, data=data, trains=False, length=1.0)
        remark = f"Nothing was trained: these are the weights in {Path(weights).name}."
        return replace(self, jobs=(given,), departures=(*self.departures, remark))


def _model(table: Table) -> tuple[str, Table, Origin]:
    common = {field.name for field in fields(Origin)}
    origin = Origin(**checked({k: v for k, v in table.items() if k in common}, Origin, "model"))
    rest = {"name": "lenet"} | {key: value for key, value in table.items() if key not in common}
    name = str(rest.pop("name"))
    if ":" not in name:
        build = look_up("model", name.lower(), ARCHITECTURES)
        return name.lower(), checked(rest, build, "model", skip=2), origin
    for key in () if plugins.is_plugin(name) else rest:
        raise unknown("key", f"model.{key}", (f"model.{known}" for known in common))
    return plugins.absolute(name), rest, origin


def _jobs(variant: str, ending: str, point: Table, table: Table) -> list[Job]:
    layout = _Layout(**checked(table, _Layout, ""))
    seeds = layout.seeds
    require(
        seeds and len(set(seeds)) == len(seeds) and all(0 <= seed < 2**63 for seed in seeds),
        f"seeds must list different numbers from 0 up, not {list(seeds)}.",
    )
    data = DataChoice(**checked(layout.data, DataChoice, "data"))
    require("bounds" not in (layout.objective or {}), "Set data.bounds, not objective.bounds.")
    chosen = {"name": "goodfellow"} | (layout.objective or {})
    named, objective = choices.objective(chosen, data.bounds)
    settings = checked(layout.train, Settings, "train")
    settings |= {key: plugins.absolute(str(settings[key])) for key in PLUGINS if settings[key]}
    train = Settings(**settings)
    evaluate = Evaluation(**checked(layout.evaluate, Evaluation, "evaluate"))
    require(data.validation != 0 or not train.select, "train.select needs data.validation above 0.")
    model, options, origin = _model(layout.model or {})
    origin = replace(origin, start=origin.start and origin.start + ending)
    given = data, model, options, origin, objective, train, evaluate, named, variant, point
    jobs = [Job(variant + ending, seed, *given, layout.shortens) for seed in seeds]
    sweep_sizes(threat_of(jobs[0].eps, data.bounds), evaluate.epsilons)
    return jobs


def _grid(variant: str, table: Table, overrides: Table) -> list[Job]:
    """A variant's jobs at each point of its grid. The command line wins over the grid."""
    grid = _Layout(**checked(tables.merged(table, overrides), _Layout, "")).grid or {}
    jobs = []
    for ending, point in grids.points(grid, overrides):
        change = reduce(tables.merged, starmap(tables.nested, point.items()), Table())
        _resolve_data(change)
        jobs += _jobs(
            variant, ending, point, tables.merged(tables.merged(table, change), overrides)
        )
    return jobs


def _check_name(kind: str, name: str, named: str) -> None:
    require(
        re.fullmatch(r"\w[\w.+-]{0,99}", name),
        f"{kind} {name!r} names a {named}, so use only letters, digits and . + - _ in it.",
    )


def _written(base: Table, variant: str) -> Table:
    """A variant as the recipe's file has it."""
    return tables.merged(base, base.get("variants", {}).get(variant, {}))


def _full(base: Table, variant: Table) -> Table:
    """What a variant is laid over: the rest of the recipe, and the variant that it shortens."""
    if (name := variant.get("shortens")) is not None and str(name) not in base.get("variants", {}):
        raise unknown("variant to shorten", str(name), base.get("variants", {}))
    return _written(base, str(name)) if name else base


def _with_lengths(jobs: list[Job], full: Table) -> list[Job]:
    epochs = full.get("train", {}).get("epochs", Settings.epochs)
    if not isinstance(epochs, int) or "train.epochs" in jobs[0].point:
        return jobs
    return [replace(job, length=min(1.0, job.train.epochs / max(epochs, 1))) for job in jobs]


def _variants(base: Table, variants: dict[str, Table], overrides: Table) -> list[Job]:
    jobs: list[Job] = []
    for name, variant in variants.items():
        _check_name("Variant", name, "folder")
        if "variants" in base and name not in base["variants"]:
            raise unknown("variant", name, base["variants"])
        try:
            full = _full(base, variant)
            own = _grid(name, tables.merged(full, variant), overrides)
            jobs += _with_lengths(own, full if "shortens" in variant else _written(base, name))
        except DefendError as error:
            raise DefendError(f"In variant {name!r}: {error}") from error
    return jobs


def _about[M: Models](kind: type[M], table: Table, jobs: Sequence[Job], where: str) -> M:
    """A claim or a drawing. Where there is one full variant, it need not be named."""
    full = {job.name for job in jobs if not job.shortens}
    only = {"variant": next(iter(full))} if len(full) == 1 else {}
    made = kind(**checked(only | table, kind, where))
    for name in set(made.variants) - {job.name for job in jobs}:
        raise unknown(f"variant in {where[:-1]} {table['name']!r}:", name, full)
    return made


def _claim(table: Table, jobs: Sequence[Job]) -> Claim:
    claim = _about(Claim, table, jobs, "claims")
    return replace(claim, measure=choices.measure(claim.measure)[0])


def _drawing(table: Table, jobs: Sequence[Job]) -> Drawing:
    drawing = _about(Drawing, table, jobs, "figures")
    _check_name("Figure", drawing.name, "file")
    require(plugins.is_plugin(drawing.draw), f"Name draw as file.py:name, not {drawing.draw!r}.")
    plugins.resolve(drawing.draw, "drawing")
    return drawing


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
        require(
            source not in catalog.papers(), f"{source} is a paper. Run: defend reproduce {source}"
        )
        raise unknown("recipe or file", source, shipped)
    base, overrides = tables.read(path), tables.overrides(assignments)
    require(base, f"{path} is empty: it sets nothing.")
    for typed in (base, overrides) if path == own else (overrides,):
        _resolve_data(typed)
    whole = tables.merged(base, overrides)
    layout = _Layout(**checked(whole, _Layout, ""))
    if layout.variants:
        jobs = _variants(base, layout.variants, overrides)
    else:
        jobs = _with_lengths(_grid(path.stem, base, overrides), base)
    earlier: set[str] = set()
    for job in jobs:
        start = job.origin.start
        require(
            not start or label(start, job.seed) in earlier,
            f"{job.label} starts from {start!r}, which is not an earlier variant with that seed.",
        )
        require(job.label not in earlier, f"Two runs have the name {job.label}. Rename a variant.")
        earlier.add(job.label)
    claims = tuple(_claim(table, jobs) for table in layout.claims)
    drawings = tuple(_drawing(table, jobs) for table in layout.figures)
    changed = (
        [f"Overridden, whatever is said above: {' '.join(assignments)}."]
        if assignments and claims
        else []
    )
    seeds = (f"variants.{name}.seeds" for name in layout.variants or ())
    harmless = ("seeds", "evaluate.", "train.epochs", *seeds)
    altered = any(not key.startswith(harmless) for key in tables.dotted(overrides))
    return Recipe(
        path.stem,
        layout.description,
        tuple(jobs),
        claims,
        drawings,
        (*layout.departures, *changed),
        altered,
    )
