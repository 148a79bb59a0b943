"""A user's own attacks. Their points are projected and verified, as ours are."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from defend.errors import require
from defend.plugins import users_code
from defend.targets.target import Target
from defend.threats.threat import Threat

OwnAttack = Callable[[nn.Module, Tensor, Tensor, Threat], Any]
_TAKEN = (
    "clean",
    "fgsm",
    "deepfool",
    "apgd",
    "apgd-targeted",
    "narrowing",
    "fab",
    "square",
    "transfer",
)


def named(attacks: Iterable[OwnAttack] | Mapping[str, OwnAttack]) -> dict[str, OwnAttack]:
    """Each under its function's name, with a number where that name is taken."""
    found: dict[str, OwnAttack] = {}
    pairs = attacks.items() if isinstance(attacks, Mapping) else ((None, a) for a in attacks)
    for given, attack in pairs:
        require(callable(attack), f"An attack is a function of model, x, y and threat: {attack!r}.")
        function = attack.func if isinstance(attack, partial) else attack
        name = base = given or str(getattr(function, "__name__", type(function).__name__))
        for number in range(2, len(found) + 3):
            name = f"{base} {number}" if name in (*found, *_TAKEN) else name
        found[name] = attack
    return found


def points_of(
    name: str, attack: OwnAttack, target: Target, x: Tensor, y: Tensor, threat: Threat
) -> Tensor:
    """The attack's points for one block, brought inside the threat."""
    parts = []
    for images, labels in zip(x.split(target.batch_size), y.split(target.batch_size), strict=True):
        with users_code(f"The attack {name}"), target.lent_out() as model:
            points = torch.as_tensor(attack(model, images.clone(), labels.clone(), threat))
        require(
            points.shape == images.shape,
            f"The attack {name} must return one point for each input, of shape "
            f"{tuple(images.shape)}. It returned {tuple(points.shape)}.",
        )
        points = points.detach().to(images)
        parts.append(threat.project(points.where(points.isfinite(), images), images))
    return torch.cat(parts)
