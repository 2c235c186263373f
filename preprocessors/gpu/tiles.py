"""Cover dense images of any sizes with square tiles: one program for each tile of each channel."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from preprocessors import images
from preprocessors.gpu.queue import Queue, Table
from preprocessors.jit import brief_kernel

ADDRESS, HEIGHT, WIDTH = map(tl.constexpr, (images.ADDRESS, images.HEIGHT, images.WIDTH))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TYPES = {torch.uint8: tl.uint8, torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
GPU_TILE = 32  # a warp wide, and four pixels for each thread

_tile = 128 if INTERPRETED else GPU_TILE  # the interpreter takes its time for each program, not for each pixel


def cover(queue: Queue, kernel: Any, table: Table, sizes: np.ndarray, channels: int, *arguments: Any) -> None:
    """Launch `kernel(table, across, *arguments, TILE)` over images of `sizes`, with no multiply fused unasked."""
    down, across, side = tiling(sizes)
    if down and across:
        grid = len(sizes) * across, down, channels
        queue.launch(kernel, grid, table, across, *arguments, side, num_warps=8, enable_fp_fusion=False)


def tiling(sizes: np.ndarray) -> tuple[int, int, int]:
    """How many tiles down and across cover the largest of `sizes`, and their side."""
    height, width = _largest(sizes)
    return -(-height // _tile), -(-width // _tile), _tile


@brief_kernel
def _largest(sizes: np.ndarray) -> tuple[int, int]:
    """NumPy is slow to reduce such short lines."""
    height = width = 0
    for i in range(len(sizes)):
        height, width = max(height, sizes[i, 0]), max(width, sizes[i, 1])
    return height, width


def sizes_of(views: np.ndarray) -> np.ndarray:
    return views[:, images.HEIGHT : images.WIDTH + 1]


@triton.jit
def tile(across: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's row and channel, and the y and x of its pixels."""
    i = tl.arange(0, TILE * TILE)
    y, x = tl.program_id(1) * TILE + i // TILE, tl.program_id(0) % across * TILE + i % TILE
    return (tl.program_id(0) // across).to(tl.int64), tl.program_id(2), y, x


@triton.jit
def plane(view: tl.tensor, channel: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """A pointer to one channel of a view, and its height and width."""
    height, width = tl.load(view + HEIGHT), tl.load(view + WIDTH)
    first = tl.load(view + ADDRESS).to(tl.pointer_type(TYPE)) + channel * height * width
    return first, height.to(tl.int32), width.to(tl.int32)


@triton.jit
def offset(y: tl.tensor, x: tl.tensor, width: tl.tensor) -> tl.tensor:
    return y.to(tl.int64) * width + x


@triton.jit
def limit(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """As `torch.clamp`, which keeps a NaN."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def load_float(pointer: tl.tensor) -> tl.tensor:
    """The float32 whose bits a table of int64 holds."""
    return tl.load(pointer).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def write(pointers: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    """To uint8, a float32 is truncated and wraps."""
    if pointers.dtype.element_ty == tl.uint8:
        value = value.to(tl.int32).to(tl.uint8)
    tl.store(pointers, value, inside)
