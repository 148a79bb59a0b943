"""The tables and sentences that the terminal and the page share."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from defend.reporting.record import Record
from defend.threats.budgets import NORMS as BALLS
from defend.threats.budgets import as_threat, described

NORMS = {name: BALLS[name].symbol for name in ("l2", "linf", "l1")}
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
VERDICTS = ("reproduced", "differs", "not run")
HOW_TO_READ = (
    "Robust accuracy is the share of images that survived every attack at ε, so it is an upper "
    "bound; certified accuracy is proved by interval bounds, and is a lower bound. Beneath each "
    "figure: its 95% interval and sample size. All figures in a row are on the same images."
)


def labels(runs: list[Record]) -> list[str]:
    """A name for each run, with its seed where that tells runs apart."""
    names = [run["name"] for run in runs]
    return [
        run["name"] if names.count(run["name"]) == 1 else f"{run['name']}, seed {run['seed']}"
        for run in runs
    ]


def _alone(run: Record) -> Record:
    """Accuracy under each member of a union, and under each of the user's attacks."""
    members = {f"robust in {NORMS[name]}": share for name, share in run["members"].items()}
    return {f"{name} alone": share for name, share in run["attacks"].items()} | members


def further_columns(runs: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in _alone(run)))


def accuracy_columns(runs: list[Record]) -> list[str]:
    clean, fgsm, *rest = ACCURACIES.values()
    return [clean, fgsm, *further_columns(runs), *rest]


def accuracy_cells(run: Record, columns: list[str]) -> list[tuple[str, str, str]]:
    """For each of the `accuracy_columns`: the figure, its interval and its sample size."""
    shares = {title: run["audited"][name] for name, title in ACCURACIES.items()} | _alone(run)
    return [
        (
            f"{share['value']:.2%}",
            f"{100 * share['low']:.1f}–{100 * share['high']:.1f}",
            f"n = {share['n']}",
        )
        if (share := shares.get(column))
        else ("n/a", "", "")
        for column in columns
    ]


def budget(run: Record) -> str:
    return described(run["threat"])


def size_label(run: Record) -> str:
    """What a curve's sizes count."""
    threat = as_threat(run["threat"])
    return f"ε ({threat.symbol})" if len(threat.members) == 1 else "share of each budget"


def attack_columns(runs: list[Record]) -> dict[str, str]:
    """The attacks that broke some image first, and their titles."""
    used = dict.fromkeys(name for run in runs for name in run["broken"])
    return {name: ATTACKS.get(name, name) for name in ATTACKS | used if name in used}


def norms_of(runs: list[Record]) -> dict[str, str]:
    """The norms in which some run has distances."""
    return {n: symbol for n, symbol in NORMS.items() if any(n in run["deepfool"] for run in runs)}


def notes(runs: list[Record]) -> Iterator[str]:
    """Sentences on the figures that are not in the table, and on the certificates that are not."""
    for label, run in zip(labels(runs), runs, strict=True):
        if (count := run["intervals"]["clean"]["n"]) > run["n"]:
            yield (
                f"{label}, on all {count} test images: clean {run['clean_accuracy']:.2%}, "
                f"FGSM {run['fgsm_accuracy']:.2%}."
            )
    for reason in dict.fromkeys(run["uncertified"] for run in runs if run["uncertified"]):
        names = dict.fromkeys(run["name"] for run in runs if run["uncertified"] == reason)
        yield f"No certificate for {', '.join(names)}: {reason}."


def distance_cells(found: Record | None) -> tuple[str, str, str]:
    """The median, ρ, and how many were fooled."""
    if found is None:
        return "n/a", "n/a", "n/a"
    median, rho = (
        "n/a" if found[key] is None else f"{found[key]:.3g}" for key in ("median", "rho")
    )
    return median, rho, f"{found['fooled']}/{found['fooled'] + found['not_fooled']}"


def distance_note(runs: list[Record]) -> str:
    algorithm = runs[0]["deepfool"]["l2"]["algorithm"]
    return (
        f"DeepFool ({algorithm}) on the correctly classified images. A failure counts as infinite "
        "in the median and is left out of ρ, the mean of ‖r‖/‖x‖. Only the paper's algorithm "
        "compares with published ρ."
    )


def warnings(run: Record) -> list[str]:
    """What the evaluation and the training watchdog saw."""
    messages = [finding["message"] for finding in run["findings"]]
    history = run.get("history", {})
    if history.get("overfit_epoch"):
        messages.append(
            f"Catastrophic overfitting in epoch {history['overfit_epoch']}; these are the weights "
            f"of epoch {history['kept_epoch']}."
        )
    return messages


def seed_spreads(runs: list[Record]) -> Iterator[str]:
    """A sentence for each variant that ran with several seeds."""
    variants = defaultdict(list)
    for run in runs:
        variants[run["name"]].append(run)
    for name, group in variants.items():
        if len(group) > 1:
            clean, robust = (
                [run["audited"][kind]["value"] for run in group] for kind in ("clean", "robust")
            )
            yield f"{name}, {len(group)} seeds: clean {_spread(clean)}; robust {_spread(robust)}."


def _spread(values: list[float]) -> str:
    mean, deviation = statistics.mean(values), statistics.stdev(values)
    return f"{mean:.2%} ± {deviation:.2%} (from {min(values):.2%} to {max(values):.2%})"


def example_rows(run: Record) -> dict[tuple[str, float], list[Record]]:
    rows = defaultdict(list)
    for example in run["examples"]:
        rows[example["attack"], example["eps"]].append(example)
    return rows


def caption(run: Record, example: Record) -> str:
    names = dict(enumerate(run.get("class_names") or ()))
    return " → ".join(str(names.get(example[key], example[key])) for key in ("label", "predicted"))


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
    if low is None or high is None:
        accepted = f"at most {shown(high)}" if low is None else f"at least {shown(low)}"
    else:
        accepted = f"± {shown((high - low) / 2)}"
    measured = ours(claim["measured"])
    beside = [f"{name}: {ours(value)}" for name, value in claim["beside"].items()]
    if claim["spread"] is not None:
        spread = format(claim["spread"], ".2%" if claim["is_share"] else ".2g")
        beside.insert(0, f"± {spread}, {len(claim['values'])} seeds")
    return shown(claim["paper"]), accepted, measured, beside


def tally(claims: list[Record]) -> str:
    verdicts = [claim["verdict"] for claim in claims]
    counts = ", ".join(f"{verdicts.count(v)} {v}" for v in VERDICTS if v in verdicts)
    return f"Of {len(claims)} claims: {counts.replace('differs', 'different')}."


def beaten(comparison: Record, index: int) -> str:
    """The ranks of the runs that this one is significantly more robust than, as in "2, 4–9"."""
    pairs = (pair["runs"] for pair in comparison["differences"] if pair["significant"])
    spans: list[list[int]] = []
    for rank in (second + 1 for first, second in pairs if first == index):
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
