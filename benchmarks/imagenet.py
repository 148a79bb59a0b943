"""DeepFool on a 1,000-class ResNet-18 at 224×224, beside Foolbox. Each has a process to itself."""

import multiprocessing

import foolbox
import torch
from matplotlib.cbook import get_sample_data
from torchvision.io import decode_image
from torchvision.transforms.v2 import RandomResizedCrop

import defend
from benchmarks.common import DEVICE, header, in_batches, peak_bytes, right, row, timed


def measure(library: str, size: int) -> tuple[float, str, float, float]:
    torch.manual_seed(0)
    photograph = decode_image(get_sample_data("grace_hopper.jpg", asfileobj=False))
    x = torch.stack([RandomResizedCrop(224)(photograph) / 255 for _ in range(16)]).to(DEVICE)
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
    header("library", "time", "fooled", "median L2", "peak memory of the process")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours = pool.apply(measure, ("defend", 16))
        theirs = min(pool.apply(measure, ("Foolbox", size)) for size in (1, 4))
    for name, (seconds, fooled, median, peak) in {"defend": ours, "Foolbox": theirs}.items():
        time = f"{seconds:.1f} s" + f" ({seconds / ours[0]:.1f}×)" * (name != "defend")
        row(name, time, fooled, f"{median:.3f}", f"{peak:.2f} GB")


if __name__ == "__main__":
    main()
