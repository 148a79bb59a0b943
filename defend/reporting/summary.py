"""The tables and sentences that the terminal and the pages share. Nothing here imports torch."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import PureWindowsPath
from typing import Any

from defend.reporting.methods import Method, mean_and_spread
from defend.storage.files import Record
from defend.threats.names import SYMBOLS, described

NORMS = {name: SYMBOLS[name] for name in ("l2", "linf", "l1")}
ACCURACIES = {
    "clean": "clean",
    "fgsm": "FGSM",
    "robust": "robust (at most)",
    "certified": "certified",
}
ATTACKS = {
    "clean": "already wrong",
    "fgsm": "FGSM",
    "deepfool": "DeepFool",
    "apgd": "multi-step",
    "apgd-targeted": "targeted",
    "narrowing": "narrowing",
    "fab": "FAB",
    "square": "gradient-free",
    "transfer": "transfer",
}
VERDICTS = ("reproduced", "differs", "inconclusive", "not run")
HOW_TO_READ = (
    "Robust accuracy is the share of images that survived every attack at ε, so it is an upper "
    "bound; certified accuracy is proved by interval bounds, and is a lower bound. Beneath a mean "
    "over seeds is their standard deviation, and beneath one model's figure its 95% interval; n "
    "counts the images. All figures in a row are on the same images."
)
_NOT_SETTINGS = ("sha256", "variant", "seed", "recipe", "selected_at")


def percent(mean: float, spread: float | None) -> str:
    return f"{mean:.2%}" + ("" if spread is None else f" ± {100 * spread:.2f}")


def without_folders(value: Any) -> Any:
    """Settings with each absolute path cut down to its last name."""
    if isinstance(value, dict):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(without_folders, value)]
    is_path = isinstance(value, str) and PureWindowsPath(value).root  # which reads / and \\ alike
    return PureWindowsPath(value).name if is_path else value


def settings_of(config: Record, prefix: str = "") -> dict[str, str]:
    """A resolved recipe's values, under the dotted keys that the command line takes."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        if not prefix and key in _NOT_SETTINGS:
            continue
        if isinstance(value, dict) and value and key != "eps":
            flat |= settings_of(value, f"{prefix}{key}.")
        elif isinstance(value := without_folders(value), dict | list | bool):
            flat[prefix + key] = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        else:
            flat[prefix + key] = "none" if value is None else str(value)
    return flat


def _alone(run: Record) -> Record:
    """Accuracy under each member of a union, and under each of the user's attacks."""
    members = {f"robust in {NORMS[name]}": share for name, share in run["members"].items()}
    return {f"{name} alone": share for name, share in run["attacks"].items()} | members


def further_columns(runs: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in _alone(run)))


def accuracy_columns(runs: list[Record]) -> list[str]:
    clean, fgsm, *rest = ACCURACIES.values()
    return [clean, fgsm, *further_columns(runs), *rest]


def shares_of(run: Record) -> Record:
    """By the titles of the `accuracy_columns`."""
    return {title: run["audited"][name] for name, title in ACCURACIES.items()} | _alone(run)


def over_seeds(
    method: Method, figure: Callable[[Record], float | None]
) -> tuple[float, float | None] | None:
    """The mean and spread of a figure; None if any seed lacks it."""
    values = [value for run in method.runs if (value := figure(run)) is not None]
    return mean_and_spread(values) if len(values) == len(method.runs) else None


def accuracy_of(method: Method, column: str) -> tuple[float, float | None] | None:
    return over_seeds(method, lambda run: (shares_of(run).get(column) or {}).get("value"))


def accuracy_cells(method: Method, columns: list[str]) -> Iterator[tuple[str, str, str]]:
    """For each of the `accuracy_columns`: the figure, its spread or interval, and its sample."""
    for column in columns:
        if (found := accuracy_of(method, column)) is None:
            yield "n/a", "", ""
            continue
        (mean, spread), share = found, shares_of(method.first)[column]
        interval = f"{100 * share['low']:.1f}–{100 * share['high']:.1f}"
        beneath = interval if spread is None else f"± {100 * spread:.2f}"
        yield f"{mean:.2%}", beneath, f"n = {share['n']}"


def seed_count(method: Method) -> str:
    return f"{len(method.runs)} seeds" * (len(method.runs) > 1)


def budget(run: Record) -> str:
    return described(run["threat"])


def attack_columns(runs: list[Record]) -> dict[str, str]:
    """The attacks that broke some image first, and their titles."""
    used = dict.fromkeys(name for run in runs for name in run["broken"])
    return {name: ATTACKS.get(name, name) for name in ATTACKS | used if name in used}


def broken_cells(method: Method, attacks: Sequence[str]) -> list[str]:
    """How many images each attack broke first, and how many survived: the mean over seeds."""
    counts = [[run["broken"].get(attack, 0) for run in method.runs] for attack in attacks]
    counts.append([run["n"] - sum(run["broken"].values()) for run in method.runs])
    return [f"{round(mean_and_spread(values)[0], 1):g}" for values in counts]


def norms_of(runs: list[Record]) -> dict[str, str]:
    """The norms in which some run has distances."""
    return {n: symbol for n, symbol in NORMS.items() if any(n in run["deepfool"] for run in runs)}


def notes(rows: Sequence[Method]) -> Iterator[str]:
    """Sentences on the figures that are not in the table, and on the certificates that are not."""
    uncertified = defaultdict(list)
    for method in rows:
        if (count := method.first["intervals"]["clean"]["n"]) > method.first["n"]:
            clean, fgsm = (
                percent(*mean_and_spread([run[f"{name}_accuracy"] for run in method.runs]))
                for name in ("clean", "fgsm")
            )
            yield f"{method.name}, on all {count} test images: clean {clean}, FGSM {fgsm}."
        for reason in dict.fromkeys(filter(None, (run["uncertified"] for run in method.runs))):
            uncertified[reason].append(method.name)
    for reason, names in uncertified.items():
        yield f"No certificate for {', '.join(names)}: {reason}."


def distance_of(method: Method, norm: str, key: str) -> tuple[float, float | None] | None:
    return over_seeds(method, lambda run: run["deepfool"].get(norm, {}).get(key))


def distance_cells(method: Method, norm: str) -> Iterator[tuple[str, str]]:
    """The median and ρ, each with its spread; and how many images of all seeds were fooled."""
    for key in ("median", "rho"):
        mean, spread = distance_of(method, norm, key) or (None, None)
        yield "n/a" if mean is None else f"{mean:.3g}", "" if spread is None else f"± {spread:.2g}"
    found = [*filter(None, (run["deepfool"].get(norm) for run in method.runs))]
    fooled, failed = (sum(each[key] for each in found) for key in ("fooled", "not_fooled"))
    yield f"{fooled}/{fooled + failed}" if found else "n/a", ""


def distance_note(runs: list[Record]) -> str:
    algorithm = runs[0]["deepfool"]["l2"]["algorithm"]
    return (
        f"DeepFool ({algorithm}) on the correctly classified images. A failure counts as infinite "
        "in the median and is left out of ρ, the mean of ‖r‖/‖x‖. Only the paper's algorithm "
        "compares with published ρ."
    )


def _warnings(run: Record) -> dict[str, str]:
    """What the evaluation and the training watchdog saw, by kind."""
    messages = {finding["kind"]: finding["message"] for finding in run["findings"]}
    history = run.get("history", {})
    if history.get("overfit_epoch"):
        messages["overfitting"] = (
            f"Catastrophic overfitting in epoch {history['overfit_epoch']}; these are the weights "
            f"of epoch {history['kept_epoch']}."
        )
    return messages


def findings(method: Method) -> Iterator[tuple[str, str]]:
    """Who each message is about, and the message. Of each kind, the first seed's stands for all."""
    kinds = defaultdict(list)
    for run in method.runs:
        for kind, message in _warnings(run).items():
            kinds[kind].append((run, message))
    for (run, message), *others in kinds.values():
        seed = run["name"] if run["seed"] is None else f"seed {run['seed']}"
        more = f" and {len(others)} more" * bool(others)
        yield method.name + f", {seed}{more}" * (len(method.runs) > 1), message


def machine(environment: Record) -> str:
    versions = "defend {defend}, torch {torch}, Python {python}".format(**environment)
    return f"{environment['hardware']}; {environment['system']}; {versions}"


def made_with(method: Method) -> dict[str, str]:
    """The precision, versions and hardware of a method's runs, as far as they were recorded."""
    facts: dict[str, list[str]] = defaultdict(list)
    for run in method.runs:
        if history := run.get("history"):
            trained = history.get("environment")
            facts["training precision"].append(history.get("precision", "not recorded"))
            facts["trained on"].append(machine(trained) if trained else "not recorded")
        facts["measured on"].append(machine(run["environment"]))
    if seconds := over_seeds(method, lambda run: run.get("train_seconds")):
        facts["training time of a run"].append(duration(seconds[0]))
    return {name: " or ".join(dict.fromkeys(values)) for name, values in facts.items()}


def example_rows(run: Record) -> dict[tuple[str, float], list[Record]]:
    rows = defaultdict(list)
    for example in run["examples"]:
        rows[example["attack"], example["eps"]].append(example)
    return rows


def class_name(run: Record, index: int) -> str:
    return str(dict(enumerate(run.get("class_names") or ())).get(index, index))


def fooled_within(found: Record) -> tuple[list[float], list[float]]:
    """DeepFool's distances in order from 0, and the share of the images fooled within each."""
    distances = [0.0, *sorted(filter(None, found["distance"]))]
    attacked = max(1, found["fooled"] + found["not_fooled"])
    return distances, [i / attacked for i in range(len(distances))]


def claim_cells(claim: Record) -> tuple[str, str, str, list[str]]:
    """The paper's figure, what is accepted for it, ours, and what stands beside ours."""

    def shown(value: float | None) -> str:
        if value is None:
            return "n/a"
        return f"{round(100 * value, 3):g}%" if claim["is_share"] else f"{value:.7g}"

    def ours(value: float | None) -> str:
        return "n/a" if value is None else f"{value:.2%}" if claim["is_share"] else f"{value:#.4g}"

    low, high = claim["accepted"]
    if low is None and high is None:
        accepted = ""
    elif low is None or high is None:
        accepted = f"at most {shown(high)}" if low is None else f"at least {shown(low)}"
    else:
        accepted = f"± {shown(float(f'{(high - low) / 2:.2g}'))}"
    measured = ours(claim["measured"])
    beside = [f"{name}: {ours(value)}" for name, value in claim["beside"].items()]
    if claim["spread"] is not None:
        spread = format(claim["spread"], ".2%" if claim["is_share"] else ".2g")
        beside.insert(0, f"± {spread}, {len(claim['values'])} seeds")
    elif len(claim["values"]) == 1:
        beside.insert(0, "one model")
    if claim["collapsed"]:
        beside.append(
            f"{claim['collapsed']} of {claim['collapsed'] + len(claim['values'])} collapsed"
        )
    return shown(claim["paper"]), accepted, measured, beside


def shortening(claim: Record) -> str:
    share = claim["shortened"]
    remarks = [share and f"shortened to {100 * share:.2g}% of the epochs"]
    return ", ".join(filter(None, [*remarks, claim.get("altered") and "with other settings"]))


def tally(claims: list[Record]) -> str:
    verdicts = [claim["verdict"] for claim in claims]
    counts = ", ".join(f"{verdicts.count(v)} {v}" for v in VERDICTS if v in verdicts)
    short = sum(bool(claim["shortened"]) for claim in claims)
    ending = f"; {short} on shortened training" * bool(short)
    return f"Of {len(claims)} claims: {counts.replace('differs', 'different')}{ending}."


def beaten(comparison: Record, rows: Sequence[Method], method: Method) -> str:
    """The ranks of the rows that `method` is significantly more robust than, as in "2, 4–9".

    With several seeds, each of its own must be significantly ahead of each of the other's.
    """
    ahead = {tuple(pair["runs"]) for pair in comparison["differences"] if pair["significant"]}
    spans: list[list[int]] = []
    for rank, other in enumerate(rows, 1):
        if not ahead.issuperset(product(method.places, other.places)):
            continue
        if spans and spans[-1][-1] == rank - 1:
            spans[-1][1:] = [rank]
        else:
            spans.append([rank])
    return ", ".join("–".join(map(str, span)) for span in spans) or "none"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def guess(verdict: Record) -> str:
    return f"{verdict['label']}, {verdict['confidence']:.1%}"


def shortened(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: (most - 1) // 2]}…{name[-(most // 2) :]}"
