"""`defend attack`: adversarial copies of image files. All that it reports is of the saved file."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
lazy from torchvision.models import ResNet18_Weights

from defend import plugins
from defend.attacks.deepfool import deepfool
from defend.attacks.eight_bit import Quantised, to_8bit
from defend.attacks.gradient import fgsm, iterated_fgsm
from defend.backends.backend import Backend
from defend.commands.subject import ModelChoice, code_of
from defend.data.pictures import read_image
from defend.data.reading import Framing
from defend.data.shapes import reshaped
from defend.data.tensors import as_labels, check_classes
from defend.errors import require
from defend.models.shapes import Shape
from defend.plugins import file_digest
from defend.reporting import terminal
from defend.reporting.record import png
from defend.reporting.triptych import triptych
from defend.storage.card import Card
from defend.storage.files import Record, as_json
from defend.storage.folder import claim, default_folder, publish
from defend.storage.identity import Identity
from defend.storage.layout import RESULTS
from defend.targets.adapter import probe
from defend.targets.shapes import shape_for
from defend.targets.target import examine
from defend.threats.box import UNIT, Box
from defend.threats.budgets import threat_of

Method = Literal["fgsm", "iterated", "deepfool"]
_PHOTO_EPS = 0.007  # as on Goodfellow's panda


@dataclass(frozen=True)
class Attack:
    method: Method
    eps: float | None
    target: int | None
    step_size: float
    steps: int
    norm: str

    def __post_init__(self) -> None:
        require(self.method != "iterated" or self.target is not None, "iterated needs --target.")
        require(
            self.method != "deepfool" or self.target is self.eps is None,
            "deepfool finds the nearest mistake, so it takes no --target or --eps.",
        )
        threat_of(self.eps or 0)
        require(
            not self.eps or self.eps >= 1 / 255 - 1e-9,
            f"eps = {self.eps} is below 1/255, so no 8-bit file could hold the change.",
        )

    def pixels(self, model: nn.Module, x: Tensor) -> Tensor:
        """The attacked image, in bytes."""
        if self.method == "deepfool":
            change = deepfool(model, x, norm=self.norm).adversarial - x
            for stretch in (1, 1.1, 1.25, 1.5, 2, 3):
                saved = to_8bit(model, x, (x + stretch * change).clamp(0, 1))
                if saved.fooled.all():
                    break
            return saved.pixels
        # Whole levels only, so that rounding cannot leave the budget.
        eps = None if self.eps is None else math.floor(255 * self.eps + 1e-6) / 255
        if self.target is None or self.method == "fgsm":
            attacked = fgsm(model, x, None, eps or 0, target=self.target)
        else:
            attacked = iterated_fgsm(
                Quantised(model), x, self.target, eps, step_size=self.step_size, steps=self.steps
            )
        return (255 * attacked).round().to(torch.uint8)


def _class_names(card: Card, count: int) -> list[str]:
    if card.model.name.startswith(plugins.TIMM) and count == 1000:
        return [f"{n} ({i})" for i, n in enumerate(ResNet18_Weights.DEFAULT.meta["categories"])]
    return list(card.class_names or map(str, range(count)))


def _read(
    path: Path, model: nn.Module, shape: Shape, framing: Framing | None
) -> tuple[Tensor, Shape]:
    """The image (1, C, H, W) on the 8-bit grid, and the shape in which the model takes it."""
    x = torch.tensor(read_image(path, shape[1:] if len(shape) == 3 else None, framing))[None] / 255
    grey = reshaped(x, (1, *x.shape[2:]))
    shape = shape or shape_for(model, grey if grey.expand_as(x).equal(x) else x)
    if math.prod(shape) == grey.numel():
        x = (255 * grey).round() / 255
    return x.contiguous(), shape


def _verdict(model: nn.Module, x: Tensor, names: list[str]) -> Record:
    with examine(model, x, Box(*UNIT)) as target:
        confidence, label = target.exact(target.like(x)).softmax(1)[0].max(0)
    return {"class": int(label), "label": names[int(label)], "confidence": float(confidence)}


def _files(stem: str) -> dict[str, str]:
    return {kind: f"{stem}-{kind}.png" for kind in ("original", "adversarial", "picture")}


def _attack_file(
    path: Path, out: Path, stem: str, model: nn.Module, card: Card, attack: Attack
) -> Record:
    x, shape = _read(path, model, card.model.shape, card.reading.framing)
    if tuple(x.shape[1:]) != shape:
        model = nn.Sequential(nn.Flatten(), nn.Unflatten(1, shape), model).eval()
    names = _class_names(card, probe(model, x).classes)
    if attack.target is not None:
        check_classes(as_labels(attack.target, 1), len(names))
    files, original = _files(stem), (255 * x[0]).round().to(torch.uint8)
    attacked = attack.pixels(model, x)[0]
    publish(out, {files["original"]: png(original), files["adversarial"]: png(attacked)})
    saved, _ = _read(out / files["adversarial"], model, tuple(x.shape[1:]), None)
    before, after = _verdict(model, x, names), _verdict(model, saved, names)
    wanted = (
        after["class"] != before["class"]
        if attack.target is None
        else after["class"] == attack.target
    )
    record = {
        "image": str(path),
        "files": files,
        "original": before,
        "adversarial": after,
        "success": wanted,
        "linf": float((255 * (saved - x)).abs().max().round()) / 255,
        "l2": float((saved - x).norm()),
    }
    publish(out, {files["picture"]: triptych(x[0], saved[0], record)})
    return record


def attack_files(
    choice: ModelChoice, paths: Sequence[Path], attack: Attack, out: Path | None, device: str | None
) -> None:
    """Each image is first scaled and cropped to the model's input, where the model states one."""
    model, card = choice.read()
    model.float().to(Backend.choose(device).device)
    require(card.bounds == UNIT, "defend attack needs a model that takes pixels in [0, 1].")
    if attack.method == "fgsm" and attack.eps is None:
        attack = replace(
            attack, eps=card.eps if isinstance(card.eps, float) and card.eps else _PHOTO_EPS
        )
    for path in paths:
        _read(path, model, card.model.shape, card.reading.framing)
    settings = {
        "model": {k: v for k, v in asdict(choice).items() if v != {}}
        | {"weights": choice.file and file_digest(choice.file)},
        "images": [file_digest(path) for path in paths],
        "attack": asdict(attack) | {"norm": str(float(attack.norm))},
        "sha256": code_of(model, card),
    }
    parts = {"attack": Identity(settings)}
    out = out or default_folder(f"attack-{choice.name}", parts)
    stems = [path.stem for path in paths]
    if len({stem.lower() for stem in stems}) < len(stems):
        stems = [f"{i}-{stem}" for i, stem in enumerate(stems, 1)]
    with claim(out, parts, [RESULTS, *(name for stem in stems for name in _files(stem).values())]):
        records = [
            _attack_file(path, out, stem, model, card, attack)
            for path, stem in zip(paths, stems, strict=True)
        ]
        publish(out, {RESULTS: as_json({"attack": settings["attack"], "images": records})})
    terminal.show_attacks(records, out)
