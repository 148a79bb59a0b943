"""A run as plain JSON values: one entry of `results.json`. All reporting reads this form."""

import base64
import io
import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from defend.attacks.deepfool import Status
from defend.audit.distances import Distances
from defend.audit.findings import masking
from defend.audit.report import Example, Report
from defend.audit.statistics import curve, share

Record = dict[str, Any]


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


def record_of(report: Report) -> Record:
    shares = {
        "clean": report.clean,
        "fgsm": report.fgsm.at(report.eps),
        "robust": report.robust,
        "certified": report.certified,
    }
    audited = [eps == report.eps for eps in report.worst_case.epsilons]
    bounds = report.bounds
    pictures = [e for e in report.examples if e.image.dim() == 3 and len(e.image) in (1, 3)]
    return {
        "eps": report.eps,
        "effort": report.effort,
        "n": report.n,
        **{f"{name}_accuracy": s and s.value for name, s in shares.items()},
        "intervals": {name: s and asdict(s) for name, s in shares.items()},
        "gradient_masking": report.gradient_masking,
        "findings": [asdict(finding) for finding in report.findings],
        "fgsm": asdict(report.fgsm),
        "worst_case": asdict(report.worst_case) | {"whole_cascade": audited},
        "broken": dict(Counter(filter(None, report.broken_by))),
        "deepfool": {
            norm: _distances(found, report.deepfool_algorithm)
            for norm, found in report.deepfool.items()
        },
        "images": {
            "index": report.indices.tolist(),
            "broken_by": list(report.broken_by),
            "radius": [finite(radius) for radius in report.radius.tolist()],
        },
        "examples": [_example(example, bounds) for example in pictures] if bounds else [],
    }


def with_hits(run: Record, attack: str, hit: Tensor) -> Record:
    """The run once a further attack at its ε has broken the audited images that `hit` marks."""
    images, eps, grid = run["images"], run["eps"], run["worst_case"]["epsilons"]
    pairs = zip(images["broken_by"], hit.tolist(), strict=True)
    broken_by = [first or (attack if now else None) for first, now in pairs]
    if broken_by == images["broken_by"]:
        return run
    pairs = zip(images["radius"], broken_by, strict=True)
    radius = [eps if by == attack else distance for distance, by in pairs]
    reach = torch.tensor([math.inf if distance is None else distance for distance in radius])
    robust = share(torch.tensor([not by for by in broken_by]))
    fgsm = sum(by not in ("clean", "fgsm") for by in broken_by) / len(broken_by)
    findings = [finding for finding in run["findings"] if finding["kind"] != "gradient_masking"]
    masked = [finding for finding in run["findings"] if finding not in findings]
    masked = [asdict(finding) for finding in masking(fgsm, robust.value, eps)] or masked
    return run | {
        "robust_accuracy": robust.value,
        "intervals": run["intervals"] | {"robust": asdict(robust)},
        "gradient_masking": bool(masked),
        "findings": masked + findings,
        "worst_case": run["worst_case"] | asdict(curve(grid, reach[:, None] > torch.tensor(grid))),
        "broken": dict(Counter(filter(None, broken_by))),
        "images": images | {"broken_by": broken_by, "radius": radius},
    }
