"""Certificates: images that no attack within ε can break."""

import torch
from torch import Tensor

from defend.attacks.classifier import Classifier
from defend.attacks.geometry import box
from defend.attacks.margins import rivals
from defend.bounds.intervals import obstacle, worst_logits


def can_certify(net: Classifier) -> bool:
    """Half precision rounds too coarsely for a bound to be a proof."""
    return obstacle(net.model) is None and net.model_dtype in (torch.float32, torch.float64)


def certified(net: Classifier, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Where interval bounds keep class `y` ahead, by more than rounding, on the whole ε-box."""
    # The bound on the last layer holds classes × features numbers for each image.
    size = max(1, min(net.batch_size, 4096 // net.classes))
    verdicts = []
    with torch.no_grad():
        for images, labels in zip(x.split(size), y.split(size), strict=True):
            low, high = (corner.to(net.model_dtype) for corner in box(images, eps, net.bounds))
            worst = worst_logits(net.model, low, high, labels)
            verdicts.append(rivals(worst, labels).amax(1) < -4 * net.tolerance(worst))
    return torch.cat(verdicts)
