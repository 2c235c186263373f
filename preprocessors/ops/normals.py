"""Normal noise as a pure function of a key and a position, with the same bits on every device.

A position is hashed to 32 bits. One is the sign, and the rest pick a quantile by the leading bits of their
value as a float32, so that the table is finest in the tail and no device's logarithm is involved.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from preprocessors.ops.rng import RowRng

STRIDE, FIRST_MIX, SECOND_MIX = 0x61C88647, 0x21F0AAAD, 0x735A2D97  # 2**32 / golden ratio squared; Wellons's mixers
SHIFT = 14  # leaves 9 bits of mantissa: 512 quantiles for each halving of the tail
ONE, _END = 127 << (23 - SHIFT), (127 + 31) << (23 - SHIFT)  # the leading bits of 1.0 and of 2.0**31
KEY_NAMES, KEY_LIMITS = ("key_low", "key_high"), (0, 2**31 - 1)


def draw_keys(rng: RowRng) -> np.ndarray:
    """int64 (N, 2), below 2**31."""
    return (rng.uniform(2) * 2**31).astype(np.int64)


@functools.cache
def quantiles() -> np.ndarray:
    """float32: the size of the noise for leading bits from ONE on. The largest is 6.2."""
    middles = ((np.arange(ONE, _END + 1, dtype=np.int32) << SHIFT) + (1 << SHIFT - 1)).view(np.float32)
    return torch.special.ndtri(torch.from_numpy(middles).double() / 2**32).abs().float().numpy()


def hashes(key: Sequence[float], shape: tuple[int, ...], first: int = 0) -> np.ndarray:
    """Flat uint32, for the positions from `first` on, which wrap at 2**32."""
    bits = np.arange(first, first + np.prod(shape)).astype(np.uint32) * STRIDE + int(key[0])
    bits = (bits ^ bits >> 16) * FIRST_MIX + int(key[1])
    bits = (bits ^ bits >> 15) * SECOND_MIX
    return bits ^ bits >> 15


def normals(key: Sequence[float], shape: tuple[int, ...], first: int = 0) -> torch.Tensor:
    """float32 noise from `hashes`."""
    bits = hashes(key, shape, first)
    leading = (bits >> 1 | 1).astype(np.float32).view(np.int32) >> SHIFT
    signed = quantiles()[leading - ONE].view(np.uint32) | bits << 31
    return torch.from_numpy(signed.view(np.float32).reshape(shape))
