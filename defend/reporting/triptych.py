"""The picture of one attack: original, perturbation and result."""

import io

from matplotlib.figure import Figure
from torch import Tensor

from defend.errors import printable
from defend.reporting.summary import guess
from defend.storage.files import Record


def triptych(original: Tensor, result: Tensor, record: Record) -> bytes:
    """A PNG, from two images (C, H, W) in [0, 1]."""
    gain = 0.5 / max(record["linf"], 1 / 255)
    size = f"L∞ {255 * record['linf']:.0f}/255, L2 {record['l2']:.3g}"
    parts = {
        f"Original\n{guess(record['original'])}": original,
        f"Perturbation × {gain:.3g}\n{size}": (0.5 + gain * (result - original)).clamp(0, 1),
        f"Result\n{guess(record['adversarial'])}": result,
    }
    figure = Figure((9, 3.6))
    figure.subplots_adjust(0.01, 0.02, 0.99, 0.84, wspace=0.03)
    for axes, (title, image) in zip(figure.subplots(1, 3), parts.items(), strict=True):
        axes.imshow(image.permute(1, 2, 0).numpy(), "gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(printable(title), fontsize=11, parse_math=False)
        axes.set_axis_off()
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()
