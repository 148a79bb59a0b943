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
    """The name of a data set, or a path."""
    test: str | None = None
    """A separate test set. By default it is the test split of `name`."""
    validation: int | None = None
    """How many training examples to hold out. By default a tenth, and at most 5,000. They are
    the same examples for every seed."""
    bounds: Bounds = UNIT
    """The lowest and the highest value of an input, or `none`."""
    shape: tuple[int, ...] | None = None
    """The shape of one input. By default it is the data's own."""
    classes: tuple[int, ...] | None = None
    """Keep only these classes, and number them from 0 in this order."""
    attack: Literal["deepfool", "fgsm"] | None = None
    """`deepfool` or `fgsm`: train on one fixed attacked copy of the data, which is made on the
    starting weights as in the DeepFool paper."""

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
    """A file of weights to start from."""
    start: str | None = None
    """An earlier variant whose trained weights to start from."""
    pretrained: bool = True
    """Whether a timm model starts from its published weights."""
    mean: float | tuple[float, ...] | None = None
    """Subtract this from the inputs inside the model: one number, or one for each channel."""
    std: float | tuple[float, ...] | None = None
    """Then divide them by this."""


@dataclass(frozen=True)
class Evaluation:
    eps: Budget = None
    """The budget to measure at. By default it is the objective's, or for `plain` 30% of the
    range."""
    n: int = 1000
    """How many test images get DeepFool and the audit."""
    effort: Effort = "default"
    """`default` or `full`: how hard the audit searches."""
    epsilons: tuple[float, ...] | None = None
    """The sizes of the FGSM sweep. At full effort each of them gets the whole audit."""
    attacks: tuple[Table | str, ...] = ()
    """Attacks of your own to run as well, each named as `file.py:name`."""
    deepfool: Literal["refined", "paper"] = "refined"
    """`refined` reports the least distances found. `paper` reports those of the paper's own
    algorithm, which compare with published ones."""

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
