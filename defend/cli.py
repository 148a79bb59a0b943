"""The command line: arguments and printing. Commands import torch only when they need it."""

import sys
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from defend import catalog
from defend.errors import DefendError

app = typer.Typer(
    help="Adversarial training, and robustness measurements that can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Out = Annotated[Path | None, typer.Option(help="Output folder. Default: one under runs/.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1... Default: CUDA if present.")]


class Effort(StrEnum):
    default = "default"
    full = "full"


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A name from `defend list`, or a TOML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=3.")
    ] = None,
    out: Out = None,
    device: Device = None,
) -> None:
    """Train, evaluate, log and write the report. The same command again resumes."""
    with _interruptible("Run the same command again to go on from the last finished epoch."):
        from defend.experiment.recipe import read_recipe
        from defend.experiment.run import train_recipe

        train_recipe(read_recipe(recipe, overrides or ()), out, device)


@app.command()
def evaluate(
    model: Annotated[str, typer.Argument(help="A shipped name, a run folder or a checkpoint.")],
    data: Annotated[
        str | None, typer.Option(help="Default: what the model was trained on.")
    ] = None,
    eps: Annotated[str | None, typer.Option(help="0.3 or 8/255. Default: the training ε.")] = None,
    effort: Annotated[Effort, typer.Option(help="How hard to search.")] = Effort.default,
    n: Annotated[int, typer.Option(help="Images for DeepFool and the audit.")] = 1000,
    out: Out = None,
    device: Device = None,
) -> None:
    """Measure a model's robustness on the test set, log it and write the report."""
    with _interruptible("Run the same command again to start the evaluation afresh."):
        from defend.experiment.recipe import Evaluation
        from defend.experiment.run import evaluate_checkpoint
        from defend.experiment.tables import number

        how = Evaluation(None if eps is None else number(eps, "--eps"), n, effort.value)
        evaluate_checkpoint(model, data, how, out, device)


@app.command("list")
def list_shipped() -> None:
    """Show the recipes and models that ship with defend."""
    print("Recipes (defend train NAME)")
    for name, path in catalog.recipes().items():
        print(f"  {name:12}{tomllib.loads(path.read_text(encoding='utf-8'))['description']}")
    print("\nModels (defend evaluate NAME), each trained by the recipe of that name")
    print(f"  {', '.join(catalog.checkpoints())}")


@contextmanager
def _interruptible(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"\nStopped. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"\nWarning: {message}\n"
    try:
        app(prog_name="defend")
    except (DefendError, OSError) as error:
        sys.exit(f"Error: {error}")
