"""Convolution as a product of spectra, which on small images takes far less arithmetic.

Every stage is a real matrix product, so autograd gives the gradients. A complex product takes
three real ones (Gauss): from ac, bd and (a + b)(c + d). So each frequency has three *planes*.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from defend.backends import bulk

_LONGEST, _MOST_SPECTRUM = 32, 1 << 22  # pixels on a side; numbers that stay in a cache
# Against the direct kernel's multiplications, the cost of one in the product and in a transform,
# and that of the extra calls. With AVX-512 the direct kernel can be twice as fast again.
_PRODUCT, _TRANSFORM, _CALLS = 1.4, 2.0, 1e7
_MARGIN = 2.0 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1.0


class _Axis(NamedTuple):
    length: int
    kernel: int
    padding: int

    @property
    def period(self) -> int:
        """What wraps around from one edge must land in the padding of the other."""
        return self.length + self.padding

    @property
    def out(self) -> int:
        return self.length + 2 * self.padding - self.kernel + 1

    def waves(self, frequencies: int) -> list[Tensor]:
        """Each frequency's wave at the places of the input, the kernel and the output."""
        turns = torch.arange(frequencies).double() * (-2j * math.pi / self.period)
        places = torch.arange(self.length), self.padding - torch.arange(self.kernel)
        return [torch.outer(turns, each).exp() for each in (*places, torch.arange(self.out))]


def _planes(z: Tensor, dim: int) -> Tensor:
    return torch.stack([z.real, z.imag, z.real + z.imag], dim + 1).flatten(0, dim + 1)


@lru_cache(64)
@torch.inference_mode(False)
def _matrices(down: _Axis, across: _Axis) -> list[Tensor]:
    """For the input down and across, for the weights, and for the output across and down."""
    with torch.device("cpu"):
        half = down.period // 2 + 1  # a real image's other frequencies mirror these
        into_d, kernel_d, out_d = down.waves(half)
        into_a, kernel_a, out_a = across.waves(across.period)
        out_d[1 : (down.period + 1) // 2] *= 2
        shares = torch.tensor([1 - 1j, -1 - 1j, 1j])[:, None] / (down.period * across.period)
    back = (out_a.conj()[:, None] * shares).flatten(0, 1).T
    matrices = (
        torch.stack([into_d.real, into_d.imag], 1).flatten(0, 1),
        _planes(torch.cat([into_a, 1j * into_a], 1), 0).expand(half, -1, -1),
        _planes(torch.einsum("ai,bj->abij", kernel_d, kernel_a).flatten(2), 1),
        torch.cat([back.real, back.imag]).expand(half, -1, -1),
        torch.stack([out_d.real, out_d.imag], 1).flatten(0, 1).T,
    )
    return [matrix.float().contiguous() for matrix in matrices]


def _axes(x: Tensor, weight: Tensor, padding: tuple[int, int]) -> list[_Axis]:
    return list(map(_Axis, x.shape[2:], weight.shape[2:], padding, strict=True))


def pays(x: Tensor, weight: Tensor, padding: tuple[int, int]) -> bool:
    """Whether this takes less time than the direct kernel. It counts, so that runs repeat."""
    count = bulk.count(x)
    if not count or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    (down, across), (after, before) = _axes(x, weight, padding), weight.shape[:2]
    half, taps = down.period // 2 + 1, down.kernel * across.kernel
    planes = 3 * half * across.period
    fits = max(down.period, across.period) <= _LONGEST and min(down.out, across.out) > 0
    if not fits or planes * before * after > _MOST_SPECTRUM:
        return False
    each = before * across.length * (half * down.length + planes)
    each += after * across.out * (half * down.out + planes)
    transforms = 2 * each * count + planes * taps * before * after
    spectral = _PRODUCT * planes * before * after * count + _TRANSFORM * transforms + _CALLS
    # The direct kernel works on eight channels at a time.
    direct = down.out * across.out * taps * math.prod(8 * math.ceil(n / 8) for n in (before, after))
    return _MARGIN * spectral < direct * count


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    """`conv2d` at stride 1 in float32. The output is channels-last."""
    (down, across), (after, before) = _axes(x, weight, padding), weight.shape[:2]
    into_d, into_a, kernel, out_a, out_d = _matrices(down, across)
    filters = (kernel @ weight.permute(2, 3, 1, 0).reshape(-1, before * after)).view(
        -1, before, after
    )

    def filtered(images: Tensor) -> Tensor:
        z = into_d @ images.permute(2, 3, 0, 1).reshape(down.length, -1)
        z = into_a @ z.view(len(into_a), 2 * across.length, -1)
        z = z.view(len(filters), len(images), before) @ filters
        z = out_a @ z.view(len(out_a), 3 * across.period, -1)
        z = out_d @ z.view(2 * len(out_a), -1)
        return z.view(down.out, across.out, len(images), after).permute(2, 0, 1, 3)

    pieces = math.ceil(len(x) * len(filters) * max(before, after) / _MOST_SPECTRUM)
    out = torch.cat([*map(filtered, x.chunk(pieces) if pieces > 1 else [x])])
    return (out if bias is None else out.add_(bias)).permute(0, 3, 1, 2)
