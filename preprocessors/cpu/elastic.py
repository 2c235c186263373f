"""Make noise, blur it and warp by it, for as many rows at a time as stay in the L2 cache."""

import numpy as np

from preprocessors import simd
from preprocessors.cpu import warp
from preprocessors.cpu.blur import blur
from preprocessors.cpu.normals import hashes
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.elastic import field_planes
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import BYTES, FLOAT, LANES

_BLOCK_BYTES = 1 << 17


def bind(work: Work) -> Kernel:
    (noise, gains, taps), sample = field_planes(work), warp.bind(work)
    largest = 8 * int((noise[:, HEIGHT] * noise[:, WIDTH]).max())
    block, offsets = min(max(_BLOCK_BYTES // largest, 1), len(work.params)), noise[::2, ADDRESS].tolist()
    room = block * largest + 2 * BYTES - 1 & -BYTES
    noise[:, ADDRESS] *= -1  # to count from the memory below
    fields = noise.copy()
    fields[:, ADDRESS] -= room

    def run(scratch: int, start: int, stop: int) -> None:
        memory = np.empty(2 * room + BYTES, np.uint8)
        address = memory.ctypes.data + BYTES & -BYTES
        for first in range(start, stop, block):
            last, base = min(first + block, stop), address - offsets[first]
            _fill_noise(noise, work.params, gains, base, 2 * first, 2 * last)
            blur(noise, fields, taps, 1, FLOAT, base, 2 * first, 2 * last)
            sample(scratch, first, last, address + room)

    return run


@kernel
def _fill_noise(views: np.ndarray, keys: np.ndarray, gains: np.ndarray, base: int, start: int, stop: int) -> None:
    """It may write a vector past the last plane."""
    for plane in range(start, stop):
        count, gain = views[plane, HEIGHT] * views[plane, WIDTH], simd.splat(gains[plane])
        first_key, second_key, target = keys[plane // 2, 0], keys[plane // 2, 1], base - views[plane, ADDRESS]
        for i in range(0, count, LANES):
            simd.store(target + 4 * i, hashes(first_key, second_key, plane % 2 * count + i) * gain, FLOAT)
