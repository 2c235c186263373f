"""Affine, perspective and elastic warps, nearest or bilinear."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from preprocessors.cpu import sampling
from preprocessors.cpu.memory import keep, resolve
from preprocessors.cpu.sampling import MARGIN, NOTES
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import helper, kernel
from preprocessors.ops.pixels import Work
from preprocessors.ops.warp_table import BILINEAR, FIRST_X, FIRST_Y, MODE, PIL_NEAREST, build_table
from preprocessors.simd import BYTES, LANES, TAGS, itemsize


def bind(work: Work) -> Callable[..., None]:
    """The result also takes the address of the rows' displacements: float32 (2, H, W) each, then a spare vector."""
    table, fill = build_table(work)
    words = fill
    if work.form.dtype == torch.uint8:
        words = np.zeros(len(fill) + 3 & -4, np.uint8)
        words[: len(fill)] = fill.round()
    sides = work.sources[:, HEIGHT : WIDTH + 1] + 2 * MARGIN
    room, widest = int((sides[:, 0] * sides[:, 1]).max()) + LANES, int(work.targets[:, WIDTH].max())
    settings = work.op.projective, work.op.fill is not None, room, widest
    arrays = work.sources, work.targets, table, table.astype(np.float32), fill, words.view(np.int32)
    run = functools.partial(_warp, *arrays, *settings, TAGS[work.form.dtype])
    return lambda scratch, start, stop, field=0: run(scratch, start, stop, field)


@kernel
def _warp(
    sources: np.ndarray,
    targets: np.ndarray,
    table: np.ndarray,
    singles: np.ndarray,
    fill: np.ndarray,
    fill_words: np.ndarray,
    projective: bool,
    fades: bool,
    room: int,
    widest: int,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
    field: int,
) -> None:
    size, memory = itemsize(tag), np.empty(room + NOTES * (widest + 2 * LANES), np.int32)
    line = (np.int64(memory.ctypes.data) + 4 * room + BYTES) & -BYTES
    for row in range(start, stop):
        height, width, mode = targets[row, HEIGHT], targets[row, WIDTH], int(table[row, MODE])
        exact, single = sampling.entries(table[row]), sampling.entries(singles[row])
        first_x, first_y, plane = table[row, FIRST_X], table[row, FIRST_Y], height * width * size
        for group in range(len(fill_words)):
            first = group * 4 // size
            channels, margin = min(4 // size, len(fill) - first), 0 if mode == BILINEAR else fill_words[group]
            canvas = _paint(memory, sources[row], first, channels, margin, scratch, tag)
            target = resolve(targets[row, ADDRESS], scratch) + first * plane
            for y in range(height):
                # Two short loops overlap their turns better than a long one: 30% faster.
                for x in range(0, width, LANES):
                    if mode == PIL_NEAREST:
                        point = sampling.project(exact, first_x + x, first_y + y, projective)
                    else:
                        point, at = sampling.project(single, first_x + x, first_y + y, projective), y * width + x
                        if field:
                            point = sampling.displace(point, field + 4 * at, field + 4 * (at + height * width))
                        point = sampling.in_pixels(point, canvas)
                    sampling.locate(line + 4 * NOTES * x, point, canvas, mode == BILINEAR)
                for x in range(0, width, LANES):
                    notes, at = line + 4 * NOTES * x, target + (y * width + x) * size
                    if mode == BILINEAR:
                        around = sampling.neighbours(notes, canvas)
                        for c in range(4 // size):
                            if c < channels:
                                words = sampling.blend(around, c, fill[first + c], fades, tag)
                                sampling.put_channel(at + c * plane, words, 0, width - x, tag)
                    else:
                        words = sampling.nearest(notes, canvas)
                        for c in range(4 // size):
                            if c < channels:
                                sampling.put_channel(at + c * plane, words, c, width - x, tag)
        field += 8 * height * width if field else 0
    keep(memory)


@helper
def _paint(
    memory: np.ndarray, view: np.ndarray, first: int, channels: int, margin: int, scratch: int, tag: Any
) -> tuple[int, int, int]:
    """Make `memory` a canvas of some channels, with the word `margin` around it."""
    height, width, size = view[HEIGHT], view[WIDTH], itemsize(tag)
    stride, plane = width + MARGIN, height * width * size
    source, last = resolve(view[ADDRESS], scratch) + first * plane, (channels - 1) * plane
    planes = source, source + min(plane, last), source + min(2 * plane, last), source + last
    corner = MARGIN * stride + MARGIN
    address = np.int64(memory.ctypes.data) + 4 * corner
    for y in range(height):
        for x in range(0, width, LANES):
            sampling.pack(address + 4 * (y * stride + x), planes, (y * width + x) * size, width - x, tag)
        memory[corner + y * stride + width] = memory[corner + y * stride + width + 1] = margin
    for i in range(corner):
        memory[i] = memory[(height + MARGIN) * stride + i] = margin
    return address, height, width
