"""A run as plain JSON values: one entry of `results.json`. All reporting reads this form."""

import base64
import io
import math
from dataclasses import asdict

import torch
from PIL import Image
from torch import Tensor

from defend.attacks.deepfool import Status
from defend.audit.distances import Distances
from defend.audit.findings import LEDGER_KINDS, from_ledger
from defend.audit.ledger import Ledger
from defend.audit.report import Example, Report
from defend.storage.files import Record

_AUDITED_ONLY = ("robust", "certified")  # clean and FGSM accuracy are known for all the data too


def finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def _distances(found: Distances, algorithm: str) -> Record:
    return {
        "algorithm": algorithm,
        "median": finite(found.median),
        "rho": finite(found.rho),
        **{status.name.lower(): found.count(status) for status in Status},
        "distance": [finite(distance) for distance in found.distance.tolist()],
        "status": [Status(status).name.lower() for status in found.status.tolist()],
        "iterations": found.iterations.tolist(),
    }


def png(pixels: Tensor) -> bytes:
    """From bytes (C, H, W), grey or colour."""
    content = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy()).save(content, "png")
    return content.getvalue()


def _example(example: Example, bounds: tuple[float, float]) -> Record:
    low, high = bounds
    pixels = ((example.image - low) * 255 / (high - low)).round().to(torch.uint8)
    fields = {name: value for name, value in vars(example).items() if name != "image"}
    return fields | {"png": base64.b64encode(png(pixels)).decode()}


def _evidence(ledger: Ledger, eps: float, grid: list[float], randomised: bool) -> Record:
    """The part of a record that follows from the ledger."""
    audited, found = ledger.accuracies, list(from_ledger(ledger))
    each = {"members": ledger.members, "attacks": ledger.attacks}
    return {
        **{f"{name}_accuracy": audited[name] and audited[name].value for name in _AUDITED_ONLY},  # type: ignore[union-attr]
        "audited": {name: share and asdict(share) for name, share in audited.items()},
        **{key: {n: asdict(s) for n, s in ledger.each(own).items()} for key, own in each.items()},
        "gradient_masking": any(finding.kind == "gradient_masking" for finding in found),
        "findings": [asdict(finding) for finding in found],
        "worst_case": asdict(ledger.curve(grid, eps, randomised=randomised)),
        "broken": ledger.broken,
        "images": vars(ledger),
    }


def _with_ledger(run: Record, ledger: Ledger) -> Record:
    curve = run["worst_case"]
    new = _evidence(ledger, run["eps"], curve["epsilons"], run["randomised"])
    others = [finding for finding in run["findings"] if finding["kind"] not in LEDGER_KINDS]
    return (
        run
        | new
        | {
            "intervals": run["intervals"] | {name: new["audited"][name] for name in _AUDITED_ONLY},
            "findings": new["findings"] + others,
            "worst_case": curve | new["worst_case"],
        }
    )


def record_of(report: Report) -> Record:
    shares = {"clean": report.clean, "fgsm": report.fgsm.at(report.eps)}
    grid, bounds = report.worst_case.epsilons, report.threat.box.pair
    pictures = [e for e in report.examples if e.image.dim() == 3 and len(e.image) in (1, 3)]
    run = {
        "eps": report.eps,
        "threat": report.threat.spec,
        "bounds": report.bounds,
        "effort": report.effort,
        "n": report.n,
        **{f"{name}_accuracy": share.value for name, share in shares.items()},
        "intervals": {name: asdict(share) for name, share in shares.items()},
        "gradient": report.gradient,
        "randomised": report.randomised,
        "uncertified": report.uncertified,
        "architecture": report.architecture,
        "environment": report.environment,
        "findings": [asdict(finding) for finding in report.observed],
        "fgsm": asdict(report.fgsm),
        "audited_fgsm": asdict(report.audited_fgsm),
        "worst_case": {"epsilons": grid, "whole_cascade": [eps in report.cascaded for eps in grid]},
        "deepfool": {
            norm: _distances(found, report.deepfool_algorithm)
            for norm, found in report.deepfool.items()
        },
        "examples": [_example(example, bounds) for example in pictures] if bounds else [],
    }
    return _with_ledger(run, report.ledger)


def with_verdicts(run: Record, attack: str, verdicts: list[list[float]]) -> Record:
    """The run after a further attack, given its verdicts under each member of the threat."""
    return _with_ledger(run, Ledger.read(run["images"]).with_verdicts(attack, run["eps"], verdicts))
