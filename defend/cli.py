"""The command line: arguments and printing. Commands import torch only when they need it."""

import math
import sys
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from defend import catalog
from defend.errors import DefendError, require, unknown

app = typer.Typer(
    help="Adversarial training, and robustness measurements that can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Out = Annotated[Path | None, Option(help="Output folder. Default: one under runs/.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1... Default: CUDA if present.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=3.")
]
Upload = Annotated[str, Option(help="Also send these to W&B: weights, images (of your own data).")]
Model = Annotated[
    str,
    Argument(help="A shipped name, a run folder, a checkpoint, file.py:factory or timm:NAME."),
]
Weights = Annotated[str | None, Option(help="A factory's weights: safetensors or a state dict.")]
Mean = Annotated[str | None, Option(help="The mean that the model's inputs had taken off.")]
Std = Annotated[str | None, Option(help="What they were divided by: 0.3 or 0.23,0.22,0.22.")]
Data = Annotated[str | None, Option(help="A name or path. Default: the model's own test data.")]
Eps = Annotated[str | None, Option(help="0.3 or 8/255. Default: the training ε.")]
Effort = Annotated[Literal["default", "full"], Option(help="How hard to search.")]

_RESUME = "Run the same command again to go on from the last finished epoch."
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


def _eps(text: str | None) -> float | None:
    from defend.recipe.tables import number

    return None if text is None else number(text, "--eps")


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A name from `defend list`, or a TOML file.")],
    overrides: Overrides = None,
    out: Out = None,
    device: Device = None,
    upload: Upload = "",
) -> None:
    """Train, evaluate, log and write the report. The same command again resumes."""
    with _interruptible(_RESUME):
        from defend.backends.ranks import distributed
        from defend.commands.train import train_recipe
        from defend.recipe.recipe import read_recipe

        with distributed():
            train_recipe(read_recipe(recipe, overrides or ()), out, device, _uploads(upload))


@app.command()
def evaluate(
    model: Model,
    data: Data = None,
    eps: Eps = None,
    effort: Effort = "default",
    n: Annotated[int, Option(help="Images for DeepFool and the audit.")] = 1000,
    weights: Weights = None,
    mean: Mean = None,
    std: Std = None,
    bounds: Annotated[str | None, Option(help="The inputs' range: LOW,HIGH or none.")] = None,
    out: Out = None,
    device: Device = None,
    upload: Upload = "",
) -> None:
    """Measure a model's robustness on the test set, log it and write the report."""
    with _interruptible(_RESTART):
        from defend.backends.ranks import distributed
        from defend.commands.evaluate import ModelChoice, assess
        from defend.recipe.job import Evaluation

        choice, how = ModelChoice(model, weights, mean, std), Evaluation(_eps(eps), n, effort)
        with distributed():
            assess(choice, data, bounds, how, out, device, _uploads(upload))


@app.command()
def reproduce(
    paper: Annotated[str, Argument(help="A paper from `defend list`, or a TOML file.")],
    overrides: Overrides = None,
    only: Annotated[str, Option(help="Train only these variants, separated by commas.")] = "",
    plan: Annotated[
        bool, Option("--plan", help="Train nothing: say what is left, and judge what is finished.")
    ] = False,
    out: Out = None,
    device: Device = None,
    upload: Upload = "",
) -> None:
    """Train what a paper trained, and judge each of its claims. The same command again resumes."""
    with _interruptible(_RESUME):
        from defend.backends.ranks import distributed
        from defend.commands.reproduce import reproduce
        from defend.recipe.recipe import read_recipe

        recipe = read_recipe(paper, overrides or (), catalog.papers())
        with distributed():
            reproduce(recipe, _listed(only), plan, out, device, _uploads(upload))


@app.command()
def compare(
    models: Annotated[list[str], Argument(help="Output folders, checkpoints and shipped names.")],
    data: Annotated[str | None, Option(help="Default: the first model's test data.")] = None,
    eps: Annotated[str | None, Option(help="Default: the largest of the models' own.")] = None,
    effort: Annotated[
        Literal["default", "full"] | None, Option(help="Default: what most of the runs used.")
    ] = None,
    n: Annotated[int | None, Option(help="Default: what most of the runs used, or 1000.")] = None,
    factory: Annotated[
        list[str] | None, Option(help="A file.py:factory that a model needs, and may run.")
    ] = None,
    out: Out = None,
    device: Device = None,
) -> None:
    """Rank models on the same images at one ε, on one page."""
    with _interruptible("Run the same command again to go on from the last measured model."):
        from defend.commands.compare import compare

        compare(models, factory or (), data, _eps(eps), n, effort, out, device)


@app.command()
def attack(
    model: Model,
    images: Annotated[list[Path], Argument(help="Image files.")],
    method: Annotated[
        Literal["fgsm", "iterated", "deepfool"] | None,
        Option(help="Default: iterated with a target, else fgsm."),
    ] = None,
    eps: Annotated[
        str | None, Option(help="The L∞ budget. For fgsm, the training ε or 0.007 by default.")
    ] = None,
    target: Annotated[int | None, Option(help="The class to aim for.")] = None,
    step_size: Annotated[float, Option(help="For iterated.")] = 0.001,
    steps: Annotated[int, Option(help="For iterated: the most to take.")] = 100,
    norm: Annotated[Literal["2", "inf"], Option(help="For deepfool.")] = "2",
    weights: Weights = None,
    mean: Mean = None,
    std: Std = None,
    out: Out = None,
    device: Device = None,
) -> None:
    """Save an adversarial copy of each image, and a picture of what changed."""
    with _interruptible(_RESTART):
        from defend.commands.attack import Attack, attack_files
        from defend.commands.evaluate import ModelChoice

        method = method or ("fgsm" if target is None else "iterated")
        how = Attack(method, _eps(eps), target, step_size, steps, 2 if norm == "2" else math.inf)
        attack_files(ModelChoice(model, weights, mean, std), images, how, out, device)


@app.command()
def dashboard(
    entity: Annotated[str | None, Option(help="Default: your own.")] = None,
    project: Annotated[str | None, Option(help="Default: WANDB_PROJECT, or defend.")] = None,
) -> None:
    """Create a W&B workspace with panels for what defend logs."""
    require(find_spec("wandb_workspaces"), "This needs an extra: pip install 'defend[dashboard]'.")
    from defend.reporting.dashboard import create

    print(f"Workspace: {create(entity, project)}")


@app.command("list")
def list_shipped() -> None:
    """Show the recipes, papers and models that ship with defend."""
    groups = {
        "Recipes (defend train": catalog.recipes(),
        "Papers (defend reproduce": catalog.papers(),
    }
    for title, recipes in groups.items():
        print(f"{title} NAME)")
        for name, path in recipes.items():
            print(f"  {name:12}{tomllib.loads(path.read_text(encoding='utf-8'))['description']}")
        print()
    print("Models (defend evaluate NAME), each trained by the recipe of that name")
    print(f"  {', '.join(catalog.checkpoints())}")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"\nWarning: {message}\n"
    try:
        app(prog_name="defend")
    except (DefendError, OSError) as error:
        sys.exit(f"Error: {error}")
