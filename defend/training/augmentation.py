"""Random changes to training images that keep their class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from defend.errors import require


def shifted(x: Tensor, most: int) -> Tensor:
    """Each image moved by up to `most` pixels each way. Its edges repeat into the gap."""
    require(x.dim() == 4, f"shift needs images (N, C, H, W), not inputs of {tuple(x.shape)}.")
    windows = F.pad(x, [most] * 4, "replicate").unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
    down, across = torch.randint(2 * most + 1, (2, len(x)), device=x.device)
    return windows[torch.arange(len(x), device=x.device), :, down, across]
