"""The command line: arguments and printing. Commands import torch only when they need it."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Context, Option
from typer.core import TyperCommand, TyperGroup

from defend import catalog
from defend.errors import DefendError, command_line, printable, require, unknown
lazy from defend.backends.ranks import distributed
lazy from defend.commands import shipped
lazy from defend.commands.attack import Attack, attack_files
lazy from defend.commands.compare import compare as compare_models
lazy from defend.commands.evaluate import assess
lazy from defend.commands.reproduce import reproduce as reproduce_paper
lazy from defend.commands.runs import list_runs
lazy from defend.commands.subject import ModelChoice, numbers
lazy from defend.commands.train import train_recipe
lazy from defend.recipe.job import Evaluation
lazy from defend.recipe.recipe import read_recipe
lazy from defend.recipe.tables import budget, number, parsed
lazy from defend.recipe.testing import ReadingChoice
lazy from defend.reporting.dashboard import create


class _Remembering(TyperGroup):
    """Keeps the command as it was typed, which the report shows."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = command_line(["defend", *args])
        return super().parse_args(ctx, args)


class _TakingSettings(TyperCommand):
    """Says how a recipe is changed, to someone who tries `--epochs 2`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        for word in (arg.partition("=")[0] for arg in args if arg.startswith("--")):
            if word != "--" and not get_close_matches(word, known, cutoff=0.8):
                ctx.fail(f"No such option: {word}. Change a recipe as in train.epochs=2.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Remembering,
    help="Adversarial training, and robustness measurements that can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Out = Annotated[Path | None, Option(help="Output folder. Default: one under runs/.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:1, mps... Default: a GPU if there is one.")
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as train.epochs=3."),
]
Upload = Annotated[str, Option(help="Also send these to W&B: weights, images (of your own data).")]
Model = Annotated[
    str,
    Argument(help="A shipped name, a run folder, a checkpoint, file.py:factory or timm:NAME."),
]
Weights = Annotated[str | None, Option(help="A factory's weights: safetensors or a state dict.")]
Mean = Annotated[
    str | None, Option(help="The mean that was subtracted from the inputs in training.")
]
Std = Annotated[
    str | None, Option(help="What the inputs were then divided by: 0.3 or 0.23,0.22,0.22.")
]
Data = Annotated[
    str | None, Option(help="The test data, by name or path. Default: the model's own.")
]
Eps = Annotated[
    str | None,
    Option(help="The budget: 0.3, 8/255, l2=2 or linf=0.3,l2=2. Default: the model's own."),
]
Effort = Annotated[Literal["default", "full"], Option(help="How hard to search.")]
Label = Annotated[str | None, Option(help="A CSV file's label column: its name, first or last.")]
Channels = Annotated[
    Literal["first", "last"] | None,
    Option(
        help="Whether colour data lists one whole channel first, or each pixel's channels last."
    ),
]
ClassNames = Annotated[str, Option(help="The model's classes in order, separated by commas.")]

_RESUME = "Run the same command again to go on from where it last saved."
_RESTART = "Run the same command again to start afresh."


@contextmanager
def _interruptible(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"\nStopped. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _uploads(text: str) -> list[str]:
    for word in set(_listed(text)) - {"weights", "images"}:
        raise unknown("upload", word, ("weights", "images"))
    return _listed(text)


def _reading(
    label: str | None, channels: Literal["first", "last"] | None, class_names: str
) -> ReadingChoice:
    return ReadingChoice(label, channels, tuple(_listed(class_names)) or None)


def _eps(text: str | None) -> Any:
    return None if text is None else budget(text, "--eps")


@app.command(cls=_TakingSettings)
def train(
    context: Context,
    recipe: Annotated[str, Argument(help="A name from `defend list`, or a TOML file.")],
    overrides: Overrides = None,
    out: Out = None,
    device: Device = None,
    upload: Upload = "",
) -> None:
    """Train, evaluate, log and write the report. The same command again resumes."""
    with _interruptible(_RESUME), distributed(device):
        train_recipe(
            read_recipe(recipe, overrides or ()), context.obj, out, device, _uploads(upload)
        )


@app.command()
def evaluate(
    context: Context,
    model: Model,
    arguments: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="A factory's arguments.")
    ] = None,
    data: Data = None,
    eps: Eps = None,
    effort: Effort = "default",
    n: Annotated[int, Option(help="How many images get DeepFool and the audit.")] = 1000,
    epsilons: Annotated[
        str | None, Option(help="The sweep's sizes: 0,0.1,0.2. At full effort, each is audited.")
    ] = None,
    attack: Annotated[
        list[str] | None, Option(help="An attack of your own to run as well: file.py:name.")
    ] = None,
    deepfool: Annotated[
        Literal["refined", "paper"],
        Option(help="Report the least distances found, or the paper's."),
    ] = "refined",
    weights: Weights = None,
    mean: Mean = None,
    std: Std = None,
    bounds: Annotated[str | None, Option(help="The inputs' range: LOW,HIGH or none.")] = None,
    label: Label = None,
    channels: Channels = None,
    class_names: ClassNames = "",
    out: Out = None,
    device: Device = None,
    upload: Upload = "",
) -> None:
    """Measure a model's robustness on the test set, log it and write the report."""
    with _interruptible(_RESTART):
        choice = ModelChoice(model, weights, mean, std, dict(map(parsed, arguments or ())))
        sizes = numbers(epsilons, "--epsilons")
        how = Evaluation(
            _eps(eps), n, effort, tuple(sizes) if sizes else None, tuple(attack or ()), deepfool
        )
        with distributed(device):
            assess(
                choice,
                data,
                _reading(label, channels, class_names),
                bounds,
                how,
                context.obj,
                out,
                device,
                _uploads(upload),
            )


@app.command(cls=_TakingSettings)
def reproduce(
    context: Context,
    paper: Annotated[str, Argument(help="A paper from `defend list`, or a TOML file.")],
    overrides: Overrides = None,
    only: Annotated[str, Option(help="Train only these variants, separated by commas.")] = "",
    short: Annotated[
        bool, Option("--short", help="Train the shortened form of each variant that has one.")
    ] = False,
    weights: Annotated[str | None, Option(help="Train nothing: judge these weights.")] = None,
    plan: Annotated[
        bool, Option("--plan", help="Train nothing: say what is left, and judge what is finished.")
    ] = False,
    out: Out = None,
    device: Device = None,
    upload: Upload = "",
) -> None:
    """Train what a paper trained, and judge each of its claims. The same command again resumes."""
    with _interruptible(_RESUME):
        recipe = read_recipe(paper, overrides or (), catalog.papers())
        recipe = recipe.on_weights(weights, _listed(only)) if weights else recipe
        jobs = recipe.part(_listed(only), short=short)
        with distributed(device):
            reproduce_paper(recipe, jobs, context.obj, plan, out, device, _uploads(upload))


@app.command()
def compare(
    context: Context,
    models: Annotated[
        list[str],
        Argument(help="Output folders, a folder of those, checkpoints and shipped names."),
    ],
    data: Annotated[str | None, Option(help="The test data. Default: the first model's.")] = None,
    eps: Annotated[
        str | None, Option(help="The budget. Default: the largest that any model has.")
    ] = None,
    effort: Annotated[
        Literal["default", "full"] | None,
        Option(help="How hard to search. Default: as most runs did."),
    ] = None,
    n: Annotated[
        int | None, Option(help="How many images to audit. Default: as most runs did, or 1000.")
    ] = None,
    factory: Annotated[
        list[str] | None, Option(help="A file.py:factory that a model needs, and may run.")
    ] = None,
    label: Label = None,
    channels: Channels = None,
    class_names: ClassNames = "",
    out: Out = None,
    device: Device = None,
) -> None:
    """Rank models on the same images at one ε, on one page."""
    with _interruptible("Run the same command again to go on from the last measured model."):
        reading = _reading(label, channels, class_names)
        compare_models(
            models, factory or (), data, reading, _eps(eps), n, effort, context.obj, out, device
        )


@app.command()
def attack(
    model: Model,
    images: Annotated[list[Path], Argument(help="Image files.")],
    method: Annotated[
        Literal["fgsm", "iterated", "deepfool"] | None,
        Option(help="The attack. Default: iterated if there is a target, else fgsm."),
    ] = None,
    eps: Annotated[
        str | None, Option(help="The L∞ budget. For fgsm, the training ε or 0.007 by default.")
    ] = None,
    target: Annotated[int | None, Option(help="The class to aim for.")] = None,
    step_size: Annotated[float, Option(help="The size of each step of iterated.")] = 0.001,
    steps: Annotated[int, Option(help="The most steps that iterated takes.")] = 100,
    norm: Annotated[
        Literal["1", "2", "inf"], Option(help="The norm in which deepfool measures.")
    ] = "2",
    weights: Weights = None,
    mean: Mean = None,
    std: Std = None,
    out: Out = None,
    device: Device = None,
) -> None:
    """Save an adversarial copy of each image, and a picture of what changed."""
    with _interruptible(_RESTART):
        method = method or ("fgsm" if target is None else "iterated")
        size = None if eps is None else number(eps, "--eps")
        how = Attack(method, size, target, step_size, steps, norm)
        attack_files(ModelChoice(model, weights, mean, std), images, how, out, device)


@app.command()
def runs(
    folder: Annotated[Path, Argument(help="Where to look, at any depth.")] = Path("runs"),
    seeds: Annotated[bool, Option("--seeds", help="Also show each seed.")] = False,
) -> None:
    """List the experiments under a folder, and write a page there that follows them."""
    list_runs(folder, seeds=seeds)


@app.command()
def dashboard(
    entity: Annotated[str | None, Option(help="The W&B user or team. Default: your own.")] = None,
    project: Annotated[
        str | None, Option(help="The W&B project. Default: WANDB_PROJECT, or defend.")
    ] = None,
) -> None:
    """Create a W&B workspace with panels for what defend logs."""
    require(find_spec("wandb_workspaces"), "This needs an extra: pip install 'defend[dashboard]'.")
    print(f"Workspace: {create(entity, project)}")


@app.command("list")
def list_shipped() -> None:
    """Show the recipes, papers and models that ship with defend."""
    shipped.list_shipped()


def main() -> None:
    # Windows would encode redirected output in a code page that has no ε.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: printable(f"\nWarning: {message}\n")
    try:
        app(prog_name="defend")
    except (DefendError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))
