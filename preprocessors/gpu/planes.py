"""What the colour kernels share. They see an image as planes of pixels, and a program takes one block of them."""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.tiles import limit
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.ops import blends
from preprocessors.ops.pixels import Work

BLOCK = 1024
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}  # only torchvision's own multiply-adds round once
TO_BYTE = tl.constexpr(blends.TO_BYTE)


def build_table(work: Work) -> tuple[np.ndarray, int]:
    """Each image's source, target and pixel count; and how many blocks the largest has in a plane."""
    counts = work.sources[:, HEIGHT] * work.sources[:, WIDTH]
    table = np.stack([work.sources[:, ADDRESS], work.targets[:, ADDRESS], counts], axis=1)
    return table, -(-int(counts.max()) // BLOCK)


@triton.jit
def locate(table: tl.tensor, row: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """The source, target and pixel count of an image."""
    source, target = tl.load(table + 3 * row), tl.load(table + 3 * row + 1)
    return source.to(tl.pointer_type(TYPE)), target.to(tl.pointer_type(TYPE)), tl.load(table + 3 * row + 2)


@triton.jit
def in_range(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """What a pixel of TYPE would hold, as a float."""
    return tl.floor(limit(x, 0.0, 255.0)) if TYPE.is_int() else limit(x, 0.0, 1.0)
