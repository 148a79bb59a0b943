"""The default audit on odd defences, beside an attack that is written for each. Nothing is timed.

Each defence stands in front of a shipped model. "Its images" is the accuracy of the defence on
the audit's own returned images, measured here afresh.
Arguments choose defences by words of their names.
"""

import io
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import Tensor, nn

import defend
from benchmarks.common import header, row
from defend.data.splits import sample

IMAGES, STEPS, DRAWS = 200, 60, 100
Step = Callable[[Tensor], Tensor]


def noise(x: Tensor) -> Tensor:
    return x + 0.25 * torch.randn_like(x)


def shift(x: Tensor) -> Tensor:
    """One shift of up to two pixels for the whole batch, as `torchvision` transforms draw it."""
    down, across = torch.randint(-2, 3, (2,)).tolist()
    return x.roll((down, across), (2, 3))


def three_bits(x: Tensor) -> Tensor:
    return (7 * x).round() / 7


def median(x: Tensor) -> Tensor:
    return torch.from_numpy(ndimage.median_filter(x.detach().numpy(), (1, 1, 3, 3), mode="nearest"))


def torch_median(x: Tensor) -> Tensor:
    return F.unfold(F.pad(x, [1] * 4, "replicate"), 3).median(1).values.view_as(x)


def blur(x: Tensor) -> Tensor:
    return torch.from_numpy(
        ndimage.gaussian_filter(x.detach().numpy(), (0, 0, 1, 1), mode="constant")
    )


def torch_blur(x: Tensor) -> Tensor:
    weights = (-torch.arange(-4.0, 5).square() / 2).softmax(0)
    return F.conv2d(x, weights.outer(weights)[None, None], padding=4)


def jpeg(x: Tensor) -> Tensor:
    def one(image: np.ndarray) -> np.ndarray:
        Image.fromarray(image[0]).save(file := io.BytesIO(), "jpeg", quality=30)
        return np.asarray(Image.open(file))[None]

    pixels = (255 * x.detach()).round().byte().numpy()
    return torch.from_numpy(np.stack([*map(one, pixels)])) / 255


def passed(step: Step, backward: Step = lambda x: x) -> Step:
    """`step`, with the gradient of `backward`."""

    def forward(x: Tensor) -> Tensor:
        smooth = backward(x)
        return step(x) + smooth - smooth.detach()

    return forward


def with_dropout(model: nn.Sequential) -> Step:
    return lambda x: model[-1](F.dropout(model[:-1](x), 0.7))


@dataclass(frozen=True)
class Defence:
    name: str
    eps: float
    model: Step
    adaptive: Step  # the same function, with the gradient that an expert would give it
    random: bool = False


def defences() -> list[Defence]:
    plain, robust = (defend.load(name).requires_grad_(False) for name in ("natural", "fast"))

    def before(step: Step, model: nn.Module = plain) -> Step:
        return lambda x: model(step(x))

    return [
        Defence("Gaussian noise, 0.25", 0.1, before(noise), before(noise), True),
        Defence("random shifts", 0.3, before(shift, robust), before(shift, robust), True),
        Defence("dropout at test time", 0.12, with_dropout(plain), plain, True),
        Defence("rounding to three bits", 0.1, before(three_bits), before(passed(three_bits))),
        Defence("SciPy's median filter", 0.12, before(median), before(torch_median)),
        Defence("SciPy's Gaussian filter", 0.12, before(blur), before(torch_blur)),
        Defence("JPEG at quality 30", 0.12, before(jpeg), before(passed(jpeg))),
    ]


def scores(defence: Defence, x: Tensor, y: Tensor, draws: int = DRAWS) -> Tensor:
    with torch.no_grad():
        rounds = range(draws if defence.random else 1)
        return torch.stack([defence.model(x).argmax(1) == y for _ in rounds]).float().mean(0)


def adaptive_attack(defence: Defence, x: Tensor, y: Tensor) -> Tensor:
    """PGD on the margin, with 20 draws for each step or else five restarts and every iterate."""
    low, high = (x - defence.eps).clamp(min=0), (x + defence.eps).clamp(max=1)
    best, least = x.clone(), scores(defence, x, y, 30)
    for _ in range(1 if defence.random else 5):
        point = torch.lerp(low, high, torch.rand_like(x))
        for step in range(STEPS):
            point.requires_grad_()
            for _ in range(20 if defence.random else 1):
                logits = defence.adaptive(point)
                others = logits.scatter(1, y[:, None], -torch.inf).logsumexp(1)
                (others - logits.gather(1, y[:, None])[:, 0]).sum().backward()
            size = defence.eps * max(0.02, (1 - step / STEPS) ** 2)
            point = (point.detach() + size * point.grad.sign()).clamp(low, high)
            if step == STEPS - 1 or not defence.random:
                now = scores(defence, point, y, 30)
                best[now <= least], least = point[now <= least], least.minimum(now)
    return best


def main() -> None:
    torch.manual_seed(0)
    x, y = (tensor[sample(10_000, IMAGES)] for tensor in defend.load_data("mnist", "test"))
    header("defence", "ε", "gradient", "`evaluate`", "its images", "adaptive attack")
    for defence in (d for d in defences() if all(word in d.name for word in sys.argv[1:])):
        report = defend.evaluate(defence.model, (x, y), defence.eps)
        attacks = report.adversarial, adaptive_attack(defence, x, y)
        figures = report.robust_accuracy, *(scores(defence, found, y).mean() for found in attacks)
        gradient = "averaged" if report.randomised else report.gradient
        row(defence.name, defence.eps, gradient, *(f"{figure:.1%}" for figure in figures))


if __name__ == "__main__":
    main()
