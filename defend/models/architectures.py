"""The built-in networks. Each is a plain `nn.Sequential`, sized to the data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import nn

from defend.errors import require
from defend.models.convnet import convnet
from defend.models.layers import Maxout, Normalize, Threshold, TrainingOnly
from defend.models.shapes import Shape, width_of


def _network(
    shape: Shape,
    classes: int,
    convolution: Callable[[int, int], nn.Conv2d] | None = None,
    channels: Sequence[int] = (),
    hidden: Sequence[int] = (),
    *,
    pool: bool = False,
    relu: bool = True,
    threshold: bool = False,
    batch_norm: bool = False,
) -> nn.Sequential:
    """Convolutions with these `channels`, then fully connected layers of the `hidden` widths."""
    require(min([*channels, *hidden, 1]) >= 1, "Every layer needs a width of at least 1.")
    model = nn.Sequential(Threshold()) if threshold else nn.Sequential()
    for before, after in pairwise([shape[0], *channels]):
        assert convolution is not None
        model.append(convolution(before, after))
        model.extend([nn.BatchNorm2d(after)] * batch_norm + [nn.ReLU()] * relu)
        model.extend([nn.MaxPool2d(2)] * pool)
    widths = [width_of(model, shape), *hidden]
    model.append(nn.Flatten())
    for before, after in pairwise(widths):
        model.extend(
            [nn.Linear(before, after)] + [nn.BatchNorm1d(after)] * batch_norm + [nn.ReLU()]
        )
    return model.append(nn.Linear(widths[-1], classes))


def mlp(shape: Shape, classes: int, *, hidden: tuple[int, ...] = (500, 150)) -> nn.Sequential:
    """Fully connected. With no hidden layers it is softmax regression."""
    return _network(shape, classes, hidden=hidden)


def lenet(
    shape: Shape,
    classes: int,
    *,
    channels: tuple[int, ...] = (20, 50),
    hidden: tuple[int, ...] = (500,),
    relu: bool = True,
    threshold: bool = False,
) -> nn.Sequential:
    """Pooled 5×5 convolutions. With `relu` off after them, this is Caffe's LeNet."""
    convolution = partial(nn.Conv2d, kernel_size=5)
    return _network(
        shape, classes, convolution, channels, hidden, pool=True, relu=relu, threshold=threshold
    )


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


def stacked(
    shape: Shape,
    classes: int,
    *,
    channels: tuple[int, ...] = (32, 64, 64),
    hidden: tuple[int, ...] = (256,),
    threshold: bool = False,
) -> nn.Sequential:
    """A pooled 5×5 convolution, then a stack of 3×3 ones, pooled once."""
    require(channels and min(channels) >= 1, "channels must list widths of at least 1.")
    model = nn.Sequential(*[Threshold()] * threshold, nn.Conv2d(shape[0], channels[0], 5))
    model.extend([nn.ReLU(), nn.MaxPool2d(2)])
    for before, after in pairwise(channels):
        model.extend([nn.Conv2d(before, after, 3), nn.ReLU()])
    model.append(nn.MaxPool2d(2))
    return model.extend(mlp((width_of(model, shape),), classes, hidden=hidden))


def logistic(shape: Shape, classes: int) -> nn.Sequential:
    """Logistic regression: one logit for two classes."""
    require(classes == 2, f"Logistic regression needs two classes, not {classes}.")
    return _network(shape, 1)


def maxout(shape: Shape, classes: int, *, units: int = 240, pieces: int = 5) -> nn.Sequential:
    """The permutation-invariant network of Goodfellow et al. 2013, as pylearn2 sets it up."""
    require(units >= 1 and pieces >= 1, "units and pieces must be at least 1.")
    # Its input dropout does not rescale what it keeps.
    model = nn.Sequential(nn.Flatten(), TrainingOnly(nn.Dropout(0.2), Normalize(0, 1 / 0.8)))
    for before in (math.prod(shape), units):
        model.extend([nn.Linear(before, units * pieces), Maxout(pieces), nn.Dropout(0.5)])
    for layer in model.append(nn.Linear(units, classes)):
        if isinstance(layer, nn.Linear):
            nn.init.uniform_(layer.weight, -0.005, 0.005)
            nn.init.zeros_(layer.bias)
    return model


def trades(shape: Shape, classes: int) -> nn.Sequential:
    """The MNIST network of Zhang et al. 2019."""
    model = nn.Sequential()
    for before, after in pairwise((shape[0], 32, 64)):
        model.extend([nn.Conv2d(before, after, 3), nn.ReLU(), nn.Conv2d(after, after, 3)])
        model.extend([nn.ReLU(), nn.MaxPool2d(2)])
    head = mlp((width_of(model, shape),), classes, hidden=(200, 200))
    model.extend(head.insert(3, nn.Dropout(0.5)))
    for layer in model:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    for weight in model[-1].parameters():
        nn.init.zeros_(weight)
    return model


def tutorial(shape: Shape, classes: int, *, newer: bool = False) -> nn.Sequential:
    """The network of PyTorch's FGSM tutorial, or the `newer` one that it has had since 2023."""
    normalize = Normalize(0.1307, 0.3081)
    if newer:
        model = nn.Sequential(normalize, nn.Conv2d(shape[0], 32, 3), nn.ReLU())
        model.extend([nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)])
    else:
        # The older one was trained on normalised pixels, and then attacked on raw ones.
        model = nn.Sequential(TrainingOnly(normalize), nn.Conv2d(shape[0], 10, 5), nn.MaxPool2d(2))
        model.extend([nn.ReLU(), nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU()])
    head = mlp((width_of(model, shape),), classes, hidden=(128 if newer else 50,))
    return model.extend(head.insert(3, nn.Dropout(0.5))).append(nn.LogSoftmax(1))


ARCHITECTURES: dict[str, Callable[..., nn.Sequential]] = {
    build.__name__: build
    for build in (mlp, logistic, maxout, lenet, stacked, strided, convnet, madry, trades, tutorial)
}
ON_IMAGES = ARCHITECTURES.keys() - {"mlp", "logistic", "maxout"}
