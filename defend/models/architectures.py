"""The built-in networks. Each is a plain `nn.Sequential`, sized to the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from defend.errors import DefendError, look_up, require
from defend.models.layers import Threshold

Shape = tuple[int, ...]


def _with_head(body: list[nn.Module], shape: Shape, *widths: int) -> nn.Sequential:
    """`body`, then fully connected layers of these widths."""
    require(min(widths) >= 1, f"Layer widths must be at least 1, not {list(widths)}.")
    features = nn.Sequential(*body)(torch.zeros(1, *shape)).numel()
    head = [m for sizes in pairwise([features, *widths]) for m in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*body, nn.Flatten(), *head[:-1])


def _pooled(channels: Sequence[int], padding: int) -> list[nn.Module]:
    convolutions = [nn.Conv2d(*sizes, 5, padding=padding) for sizes in pairwise(channels)]
    return [m for conv in convolutions for m in (conv, nn.ReLU(), nn.MaxPool2d(2))]


def mlp(shape: Shape, classes: int, *, hidden: tuple[int, ...] = (500, 150)) -> nn.Sequential:
    """Fully connected. With no hidden layers it is softmax regression."""
    return _with_head([], shape, *hidden, classes)


def lenet(shape: Shape, classes: int) -> nn.Sequential:
    """Caffe's LeNet, with a ReLU after each convolution."""
    return _with_head(_pooled([shape[0], 20, 50], padding=0), shape, 500, classes)


def madry(shape: Shape, classes: int) -> nn.Sequential:
    """The MNIST network of Madry et al. 2018."""
    return _with_head(_pooled([shape[0], 32, 64], padding=2), shape, 1024, classes)


def strided(
    shape: Shape,
    classes: int,
    *,
    channels: tuple[int, ...] = (16, 32),
    hidden: int = 100,
    threshold: bool = False,
) -> nn.Sequential:
    """Two 4×4 convolutions of stride 2, then 3×3 ones; by default Wong et al.'s network."""
    require(min(channels, default=1) >= 1, f"channels must be at least 1, not {list(channels)}.")
    body: list[nn.Module] = [Threshold()] if threshold else []
    for i, sizes in enumerate(pairwise([shape[0], *channels])):
        kernel, stride = (4, 2) if i < 2 else (3, 1)
        body += [nn.Conv2d(*sizes, kernel, stride, padding=1), nn.ReLU()]
    return _with_head(body, shape, hidden, classes)


ARCHITECTURES: dict[str, Callable[..., nn.Sequential]] = {
    build.__name__: build for build in (mlp, lenet, madry, strided)
}


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build a model again."""

    name: str
    shape: Shape
    classes: int
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> nn.Module:
        build = look_up("model", self.name, ARCHITECTURES)
        try:
            return build(self.shape, self.classes, **self.options)
        except (RuntimeError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise DefendError(
                f"Model {self.name!r} cannot be built for inputs of shape {self.shape}: {cause}"
            ) from error
