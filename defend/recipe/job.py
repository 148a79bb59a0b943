"""One model to train and evaluate: a recipe's variant, with one seed."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from defend import plugins
from defend.audit.plans import Effort
from defend.errors import require
from defend.recipe import choices
from defend.recipe.tables import Table
from defend.recipe.testing import ReadingChoice
from defend.storage.identity import described
from defend.threats.box import UNIT, Bounds
from defend.threats.budgets import Budget, threat_of, usual_budget
from defend.training.extensions import FromFunction
from defend.training.objectives import Objective
from defend.training.settings import PLUGINS, Settings


@dataclass(frozen=True)
class DataChoice(ReadingChoice):
    name: str = "mnist"
    test: str | None = None
    validation: int | None = None  # training examples that are held out
    bounds: Bounds = UNIT
    shape: tuple[int, ...] | None = None
    classes: tuple[int, ...] | None = None
    attack: Literal["deepfool", "fgsm"] | None = None  # train on one fixed perturbed copy

    def __post_init__(self) -> None:
        require((self.validation or 0) >= 0, "data.validation must be at least 0.")
        require(
            self.classes is None or 2 <= len(self.classes) == len(set(self.classes)),
            "data.classes must list two or more different classes.",
        )
        require(
            self.shape is None or (self.shape and min(self.shape) > 0 and max(self.shape) < 2**16),
            f"data.shape must list sizes from 1 to 65,535, not {self.shape}.",
        )


@dataclass(frozen=True)
class Origin:
    """The keys of `[model]` that any model takes: its first weights and its normalisation."""

    weights: str | None = None
    start: str | None = None  # an earlier variant
    pretrained: bool = True  # for timm
    mean: float | tuple[float, ...] | None = None
    std: float | tuple[float, ...] | None = None


@dataclass(frozen=True)
class Evaluation:
    eps: Budget = None
    n: int = 1000
    effort: Effort = "default"
    epsilons: tuple[float, ...] | None = None
    attacks: tuple[Table | str, ...] = ()  # the user's own
    deepfool: Literal["refined", "paper"] = "refined"

    def __post_init__(self) -> None:
        require(self.n >= 1, f"n must be at least 1, not {self.n}.")
        vars(self)["attacks"] = tuple(map(choices.attack, self.attacks))

    @property
    def digests(self) -> dict[str, str]:
        """Of the code of the user's attacks."""
        names = [attack["name"] for attack in self.attacks if isinstance(attack, dict)]
        return plugins.digests_of({f"attack {i}": name for i, name in enumerate(names, 1)})


def label(variant: str, seed: int) -> str:
    return f"{variant}-seed{seed}"


@dataclass(frozen=True)
class Job:
    name: str
    seed: int
    data: DataChoice
    model: str
    model_options: Table
    origin: Origin
    objective: Objective
    train: Settings
    evaluate: Evaluation
    objective_name: str
    variant: str  # `name` without the grid point
    point: Table = field(default_factory=dict)  # the grid's values
    shortens: str | None = None  # the variant that this one is a shorter form of
    length: float = 1.0  # as a share of the epochs that the recipe gives that variant, or this one
    trains: bool = True  # if not, the weights that it starts from are the model

    @property
    def digests(self) -> dict[str, str]:
        """Of the user's code that training runs."""
        named = {key: getattr(self.train, key) or "" for key in PLUGINS}
        return plugins.digests(self.model) | plugins.digests_of(
            named | {"objective": self.objective_name}
        )

    @property
    def label(self) -> str:
        return label(self.name, self.seed)

    @property
    def eps(self) -> Budget:
        """The budget to evaluate at."""
        eps = self.evaluate.eps
        if eps is None:
            trained = self.objective.threat()
            eps = trained if trained.size else usual_budget(self.data.bounds)
        return threat_of(eps, self.data.bounds).spec

    def resolved(self) -> Table:
        """Every setting, defaults included, under the keys that a recipe uses."""
        objective = {key: value for key, value in vars(self.objective).items() if key != "bounds"}
        if isinstance(self.objective, FromFunction):
            objective = {key: objective[key] for key in ("eps", "union")} | self.objective.options
        return {
            "variant": self.name,
            "seed": self.seed,
            "data": asdict(self.data),
            "model": {"name": self.model, **self.model_options, **asdict(self.origin)},
            "objective": {"name": self.objective_name, **described(objective)},
            "train": asdict(self.train),
            "evaluate": asdict(self.evaluate) | {"eps": self.eps},
        } | ({} if self.trains else {"trains": False})
