"""A run as plain JSON values: one entry of `results.json`. All reporting reads this form."""

import base64
import io
import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import torch
from PIL import Image

from defend.attacks.deepfool import Status
from defend.evaluation.distances import Distances
from defend.evaluation.report import Example, Report

Record = dict[str, Any]


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def _distances(found: Distances, algorithm: str) -> Record:
    return {
        "algorithm": algorithm,
        "median": _finite(found.median),
        "rho": _finite(found.rho),
        **{status.name.lower(): found.count(status) for status in Status},
        "distance": [_finite(distance) for distance in found.distance.tolist()],
        "status": [Status(status).name.lower() for status in found.status.tolist()],
        "iterations": found.iterations.tolist(),
    }


def _example(example: Example, bounds: tuple[float, float]) -> Record:
    low, high = bounds
    pixels = ((example.image - low) * 255 / (high - low)).round().to(torch.uint8)
    png = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(png, "png")
    fields = {name: value for name, value in vars(example).items() if name != "image"}
    return fields | {"png": base64.b64encode(png.getvalue()).decode()}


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
        **{f"{name}_accuracy": share and share.value for name, share in shares.items()},
        "intervals": {name: share and asdict(share) for name, share in shares.items()},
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
            "radius": [_finite(radius) for radius in report.radius.tolist()],
        },
        "examples": [_example(example, bounds) for example in pictures] if bounds else [],
    }
