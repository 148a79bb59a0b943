"""`defend attack`: adversarial copies of image files. All that it reports is of the saved file."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from defend.attacks.deepfool import deepfool
from defend.attacks.eight_bit import Quantised, to_8bit
from defend.attacks.geometry import UNIT, check_eps
from defend.attacks.gradient import fgsm, iterated_fgsm
from defend.attacks.margins import classify
from defend.backends.checks import check_labels, check_model
from defend.backends.device import choose_device, placement, without_tf32
from defend.commands.evaluate import ModelChoice
from defend.data.pictures import read_image
from defend.data.shapes import reshaped, shape_for
from defend.errors import require
from defend.models import factories
from defend.models.architectures import Shape
from defend.recipe.inputs import file_digest
from defend.reporting import terminal
from defend.reporting.record import Record, png
from defend.reporting.triptych import triptych
from defend.storage.checkpoint import Card
from defend.storage.files import write, write_json
from defend.storage.folder import RESULTS, claim, default_folder

Method = Literal["fgsm", "iterated", "deepfool"]
_PHOTO_EPS = 0.007  # as on Goodfellow's panda


@dataclass(frozen=True)
class Attack:
    method: Method
    eps: float | None
    target: int | None
    step_size: float
    steps: int
    norm: float

    def __post_init__(self) -> None:
        require(self.method != "iterated" or self.target is not None, "iterated needs --target.")
        require(
            self.method != "deepfool" or self.target is self.eps is None,
            "deepfool finds the nearest mistake, so it takes no --target or --eps.",
        )
        check_eps(self.eps or 0, UNIT)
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
    if card.model.name.startswith(factories.TIMM) and count == 1000:
        from torchvision.models import ResNet18_Weights  # slow to import; holds ImageNet's names

        return [f"{n} ({i})" for i, n in enumerate(ResNet18_Weights.DEFAULT.meta["categories"])]
    return [str(label) for label in card.classes or range(count)]


def _read(path: Path, model: nn.Module, shape: Shape) -> tuple[Tensor, Shape]:
    """The image (1, C, H, W) on the 8-bit grid, and the shape in which the model takes it."""
    x = torch.tensor(read_image(path, shape[1:] if len(shape) == 3 else None))
    x = x.permute(2, 0, 1)[None] / 255
    grey = reshaped(x, (1, *x.shape[2:]))
    shape = shape or shape_for(model, grey if grey.expand_as(x).equal(x) else x)
    if math.prod(shape) == grey.numel():
        x = (255 * grey).round() / 255
    return x.contiguous(), shape


def _verdict(model: nn.Module, x: Tensor, names: list[str]) -> Record:
    device, dtype = placement(model, x)
    with torch.no_grad(), without_tf32(device):
        confidence, label = classify(model, x.to(device, dtype)).softmax(1)[0].max(0)
    return {"class": int(label), "label": names[int(label)], "confidence": float(confidence)}


def _attack_file(path: Path, stem: Path, model: nn.Module, card: Card, attack: Attack) -> Record:
    x, shape = _read(path, model, card.model.shape)
    if tuple(x.shape[1:]) != shape:
        model = nn.Sequential(nn.Flatten(), nn.Unflatten(1, shape), model).eval()
    names = _class_names(card, check_model(model, x))
    if attack.target is not None:
        check_labels(torch.tensor([attack.target]), 1, len(names))
    files = {kind: Path(f"{stem}-{kind}.png") for kind in ("original", "adversarial", "picture")}
    write(files["original"], png((255 * x[0]).round().to(torch.uint8)))
    write(files["adversarial"], png(attack.pixels(model, x)[0]))
    saved, _ = _read(files["adversarial"], model, tuple(x.shape[1:]))
    before, after = _verdict(model, x, names), _verdict(model, saved, names)
    wanted = (
        after["class"] != before["class"]
        if attack.target is None
        else after["class"] == attack.target
    )
    record = {
        "image": str(path),
        "files": {kind: file.name for kind, file in files.items()},
        "original": before,
        "adversarial": after,
        "success": wanted,
        "linf": float((255 * (saved - x)).abs().max().round()) / 255,
        "l2": float((saved - x).norm()),
    }
    write(files["picture"], triptych(x[0], saved[0], record))
    return record


def attack_files(
    choice: ModelChoice, paths: Sequence[Path], attack: Attack, out: Path | None, device: str | None
) -> None:
    """Each image is first scaled and cropped to the model's input, where the model states one."""
    model, card = choice.read()
    model.float().to(choose_device(device))
    require(card.bounds == UNIT, "defend attack needs a model that takes pixels in [0, 1].")
    if attack.method == "fgsm" and attack.eps is None:
        attack = replace(attack, eps=card.eps or _PHOTO_EPS)
    for path in paths:
        _read(path, model, card.model.shape)
    settings = {
        "model": asdict(choice) | {"weights": choice.file and file_digest(choice.file)},
        "images": [file_digest(path) for path in paths],
        "attack": asdict(attack) | {"norm": str(attack.norm)},
    }
    out = out or default_folder(f"attack-{choice.name}", settings)
    stems = [path.stem for path in paths]
    if len({stem.lower() for stem in stems}) < len(stems):
        stems = [f"{i}-{stem}" for i, stem in enumerate(stems, 1)]
    with claim(out, {"attack": settings}):
        records = [
            _attack_file(path, out / stem, model, card, attack)
            for path, stem in zip(paths, stems, strict=True)
        ]
        write_json(out / RESULTS, {"attack": settings["attack"], "images": records})
    terminal.show_attacks(records, out)
