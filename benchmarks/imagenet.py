"""DeepFool on a 1,000-class ResNet-18 at 224×224, beside Foolbox. Each has a process to itself.

The 16 images are crops of the photographs that the arguments name, or else of Matplotlib's sample.
"""

import multiprocessing
import sys

import foolbox
import torch
from matplotlib.cbook import get_sample_data
from torchvision.io import decode_image
from torchvision.transforms.v2 import RandomResizedCrop

import defend
from benchmarks.common import DEVICE, header, in_batches, peak_bytes, right, row, timed


def measure(library: str, size: int, files: list[str]) -> tuple[float, str, float, float]:
    torch.manual_seed(0)
    photographs = [decode_image(files[i % len(files)], "RGB") for i in range(16)]
    crop = RandomResizedCrop(224, scale=(0.4, 1))
    x = torch.stack([crop(photograph) / 255 for photograph in photographs]).to(DEVICE)
    model = defend.load("timm:resnet18.a1_in1k").to(DEVICE).requires_grad_(False)
    y = torch.cat([model(image[None]).argmax(1) for image in x])
    if library == "defend":
        seconds, found = timed(lambda: defend.deepfool(model, x, y).adversarial)
    else:
        wrapped, attack = (
            foolbox.PyTorchModel(model, (0, 1), DEVICE),
            foolbox.attacks.L2DeepFoolAttack(),
        )
        seconds, found = timed(in_batches, lambda x, y: attack.run(wrapped, x, y), (x, y), size)
    median = float((found - x).flatten(1).norm(dim=1).median())
    return seconds, f"{int((~right(model, found, y)).sum())}/16", median, peak_bytes() / 1e9


def main() -> None:
    files = sys.argv[1:] or [get_sample_data("grace_hopper.jpg", asfileobj=False)]
    header("library", "time", "fooled", "median L2", "peak memory of the process")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours = pool.apply(measure, ("defend", 16, files))
        theirs = min(pool.apply(measure, ("Foolbox", size, files)) for size in (1, 4))
    for name, (seconds, fooled, median, peak) in {"defend": ours, "Foolbox": theirs}.items():
        time = f"{seconds:.1f} s" + f" ({seconds / ours[0]:.1f}×)" * (name != "defend")
        row(name, time, fooled, f"{median:.3f}", f"{peak:.2f} GB")


if __name__ == "__main__":
    main()
