"""The built-in networks. Each is a plain `nn.Sequential`, sized to the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from defend.errors import DefendError, look_up, require
from defend.models.layers import Threshold

Shape = tuple[int, ...]


def _network(
    shape: Shape,
    classes: int,
    convolution: Callable[[int, int], nn.Conv2d] | None = None,
    channels: Sequence[int] = (),
    hidden: Sequence[int] = (),
    *,
    pool: bool = False,
    threshold: bool = False,
    batch_norm: bool = False,
) -> nn.Sequential:
    """Convolutions with these `channels`, then fully connected layers of the `hidden` widths."""
    require(min([*channels, *hidden, 1]) >= 1, "Every layer needs a width of at least 1.")
    model = nn.Sequential(Threshold()) if threshold else nn.Sequential()
    for before, after in pairwise([shape[0], *channels]):
        assert convolution is not None
        model.append(convolution(before, after))
        model.extend([nn.BatchNorm2d(after)] * batch_norm + [nn.ReLU()] + [nn.MaxPool2d(2)] * pool)
    widths = [model.eval()(torch.zeros(1, *shape)).numel(), *hidden]
    model.append(nn.Flatten())
    for before, after in pairwise(widths):
        model.extend(
            [nn.Linear(before, after)] + [nn.BatchNorm1d(after)] * batch_norm + [nn.ReLU()]
        )
    return model.append(nn.Linear(widths[-1], classes)).train()


def mlp(shape: Shape, classes: int, *, hidden: tuple[int, ...] = (500, 150)) -> nn.Sequential:
    """Fully connected. With no hidden layers it is softmax regression."""
    return _network(shape, classes, hidden=hidden)


def lenet(
    shape: Shape,
    classes: int,
    *,
    channels: tuple[int, ...] = (20, 50),
    hidden: tuple[int, ...] = (500,),
    threshold: bool = False,
) -> nn.Sequential:
    """Pooled 5×5 convolutions; by default Caffe's LeNet, with a ReLU after each."""
    convolution = partial(nn.Conv2d, kernel_size=5)
    return _network(shape, classes, convolution, channels, hidden, pool=True, threshold=threshold)


def madry(shape: Shape, classes: int) -> nn.Sequential:
    """The MNIST network of Madry et al. 2018."""
    convolution = partial(nn.Conv2d, kernel_size=5, padding=2)
    return _network(shape, classes, convolution, (32, 64), (1024,), pool=True)


def strided(
    shape: Shape,
    classes: int,
    *,
    channels: tuple[int, ...] = (16, 32),
    hidden: tuple[int, ...] = (100,),
    threshold: bool = False,
    batch_norm: bool = False,
) -> nn.Sequential:
    """4×4 convolutions of stride 2; by default the network of Wong et al. 2020."""
    convolution = partial(nn.Conv2d, kernel_size=4, stride=2, padding=1)
    return _network(
        shape, classes, convolution, channels, hidden, threshold=threshold, batch_norm=batch_norm
    )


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
