"""Cut out of each source only the part that a launch reads, so that nothing else has to travel."""

import bisect
from collections.abc import Callable

import numpy as np
import torch

from preprocessors import timing
from preprocessors.codecs import BatchDecoder, upright_sizes
from preprocessors.cpu.boxes import copy_boxes
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import (
    ADDRESS,
    CHANNEL_STRIDE,
    HEIGHT,
    PIXEL_STRIDE,
    ROW_STRIDE,
    WIDTH,
    Encoded,
    Pixels,
    whole_origins,
)
from preprocessors.jit import brief_kernel, kernel
from preprocessors.pipeline.backends.on_cpu import OnCpu, reach
from preprocessors.pipeline.planning.job import Launch

_SHARE_BYTES = 1 << 21  # the least copying worth handing to another thread
_PIECE_BYTES = 8_000_000  # the most to decode into at a time, so that it fits a pinned chunk

Take = Callable[[int], tuple[np.ndarray, int]]  # that many bytes to fill, and the address to note for them


def cut_out(cpu: OnCpu, images: Encoded | Pixels, launch: Launch, take: Take) -> tuple[Pixels, list[BadRow]]:
    """Write the crops into memory from `take`, which the caller keeps alive. A bad row has an empty view."""
    if isinstance(images, Encoded):
        with timing.stage(timing.DECODE):
            return _decode(cpu, images, launch, take)
    return _copy(cpu, images, launch, take), []


def _decode(cpu: OnCpu, images: Encoded, launch: Launch, take: Take) -> tuple[Pixels, list[BadRow]]:
    count, channels, boxes = len(images), cpu.decoding.channels, reach(launch)
    decoded, views = np.zeros((2, count, 6), np.int64)
    corners, origins = np.empty((count, 2), np.int64), whole_origins(count)
    decode, reservation = cpu.batch_decoder(images, launch, boxes, decoded, origins), cpu.reservations()
    bad: list[BadRow] = []
    offsets = [0, *(boxes[:, 2] * boxes[:, 3] * channels).cumsum().tolist()]

    def cut_some(start: int, stop: int, memory: np.ndarray | None, address: int) -> int:
        """As many rows as are decoded at once. Returns the first that is not done."""
        try:
            end, _pixels = decode(start, stop, memory)  # named, to outlive the copy
        except BadImage as error:
            bad.append(BadRow(start, str(error)))
            return start + 1
        size = _lay_out(boxes, origins, corners, views, channels, start, end)
        if memory is None:
            memory, address = take(size)
        _move(decoded, corners, views, channels, memory, address, start, end)
        return end

    def cut_piece(first: int, stop: int) -> int:
        """Memory is taken first, so that JPEGs are decoded in place. But a draft's size is known only afterwards."""
        if cpu.decoding.draft:
            with reservation():
                return cut_some(first, stop, None, 0)
        start, stop = first, bisect.bisect(offsets, offsets[first] + _PIECE_BYTES, first + 2, stop + 1) - 1
        memory, address = take(offsets[stop] - offsets[first] + BatchDecoder.SPILL * channels)
        while start < stop:
            used = offsets[start] - offsets[first]
            with reservation():
                start = cut_some(start, stop, memory[used:], address + used)
        return stop

    def work(start: int, stop: int) -> None:
        while start < stop:
            start = cut_piece(start, stop)

    cpu.threads.share(work, count, cpu.files_at_a_time(count))
    frames = np.concatenate([upright_sizes(images.headers, cpu.decoding), origins], axis=1)
    return Pixels(views, channels, torch.uint8, None, frames=frames), sorted(bad, key=lambda row: row.position)


@brief_kernel
def _lay_out(
    boxes: np.ndarray, origins: np.ndarray, corners: np.ndarray, views: np.ndarray, channels: int, start: int, stop: int
) -> int:
    """Find each box among what was decoded, move its origin there, and give it a view from address 0 on.

    Returns the bytes that they take.
    """
    size = 0
    for row in range(start, stop):
        view, shrink = views[row], origins[row, 2]
        for axis in range(2):
            first = max(boxes[row, axis] // shrink, origins[row, axis])
            view[HEIGHT + axis] = -(-(boxes[row, axis] + boxes[row, 2 + axis]) // shrink) - first
            corners[row, axis], origins[row, axis] = first - origins[row, axis], first
        view[ADDRESS], view[ROW_STRIDE] = size, view[WIDTH] * channels
        view[PIXEL_STRIDE], view[CHANNEL_STRIDE] = channels, 1
        size += view[HEIGHT] * view[ROW_STRIDE]
    return size


@kernel
def _move(
    decoded: np.ndarray,
    corners: np.ndarray,
    views: np.ndarray,
    channels: int,
    memory: np.ndarray,
    address: int,
    start: int,
    stop: int,
) -> None:
    """Copy what `_lay_out` placed into `memory`, unless it is there, and count the views from `address`."""
    local = np.int64(memory.ctypes.data)
    for row in range(start, stop):
        views[row, ADDRESS] += local
        if views[row, ADDRESS] != decoded[row, ADDRESS]:
            copy_boxes(decoded, corners, views, channels, 1, row, row + 1)
        views[row, ADDRESS] += address - local


def _copy(cpu: OnCpu, images: Pixels, launch: Launch, take: Take) -> Pixels:
    """Each crop keeps its source's layout, so that whole lines are copied."""
    origins, views, itemsize = images.origins, images.views.copy(), images.dtype.itemsize
    corners = np.zeros((len(images), 2), np.int64)
    if images.frames is None:  # otherwise they are crops already
        boxes = reach(launch)
        corners[:], views[:, HEIGHT : WIDTH + 1] = boxes[:, :2], boxes[:, 2:]
    planar = views[:, PIXEL_STRIDE] == 1
    views[:, ROW_STRIDE] = views[:, WIDTH] * views[:, PIXEL_STRIDE]
    areas = views[:, HEIGHT] * views[:, ROW_STRIDE]
    views[:, CHANNEL_STRIDE] = np.where(planar, areas, 1)
    sizes = np.where(planar, images.channels, 1) * areas * itemsize
    total, starts = int(sizes.sum()), sizes.cumsum() - sizes
    memory, address = take(total)

    def work(start: int, stop: int) -> None:
        copy_boxes(images.views, corners, views, images.channels, itemsize, start, stop)

    views[:, ADDRESS] = memory.ctypes.data + starts
    cpu.threads.share(work, len(images), max(len(images) * _SHARE_BYTES // total, 1))
    views[:, ADDRESS] = address + starts
    frames = np.concatenate([images.sizes, origins[:, :2] + corners, origins[:, 2:]], axis=1)
    return Pixels(views, images.channels, images.dtype, None, frames=frames)
