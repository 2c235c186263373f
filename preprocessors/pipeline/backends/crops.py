"""Cut out of each source only the part that a launch reads, so that nothing else has to travel."""

from collections.abc import Callable

import numpy as np
import torch

from preprocessors import timing
from preprocessors.codecs import upright_sizes
from preprocessors.cpu.boxes import copy_boxes
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, HEIGHT, PIXEL_STRIDE, ROW_STRIDE, WIDTH, Encoded, Pixels
from preprocessors.pipeline.backends.on_cpu import OnCpu, reach
from preprocessors.pipeline.planning.job import Launch

_SHARE_BYTES = 1 << 21  # the least copying worth handing to another thread

Take = Callable[[int], tuple[np.ndarray, int]]  # that many bytes to fill, and the address to note for them


def cut_out(cpu: OnCpu, images: Encoded | Pixels, launch: Launch, take: Take) -> tuple[Pixels, list[BadRow]]:
    """Write the crops into memory from `take`, which the caller keeps alive. A bad row has an empty view."""
    if isinstance(images, Encoded):
        with timing.stage(timing.DECODE):
            return _decode(cpu, images, launch, take)
    return _copy(cpu, images, launch, take), []


def _decode(cpu: OnCpu, images: Encoded, launch: Launch, take: Take) -> tuple[Pixels, list[BadRow]]:
    count, channels = len(images), cpu.decoding.channels
    views, origins = np.zeros((count, 6), np.int64), np.ones((count, 3), np.int64)
    decode = cpu.decoder(images, launch, np.empty_like(views), origins)
    boxes = reach(launch).tolist()
    bad, reservation = [], cpu.reservations()

    def work(row: int, _: int) -> None:
        with reservation():
            cut(row)

    def cut(row: int) -> None:
        try:
            pixels = decode(row)
        except BadImage as error:
            bad.append(BadRow(row, str(error)))
            return
        (top, left, height, width), (y, x, shrink) = boxes[row], origins[row].tolist()
        bottom, right = -(-(top + height) // shrink), -(-(left + width) // shrink)
        top, left = max(top // shrink, y), max(left // shrink, x)
        crop = pixels[top - y : bottom - y, left - x : right - x]
        memory, address = take(crop.size)
        memory.reshape(crop.shape)[:] = crop
        views[row] = address, *crop.shape[:2], crop.shape[1] * channels, channels, 1
        origins[row, :2] = top, left

    cpu.threads.share(work, count, 1)
    frames = np.concatenate([upright_sizes(images.headers, cpu.decoding), origins], axis=1)
    return Pixels(views, channels, torch.uint8, None, frames=frames), sorted(bad, key=lambda row: row.position)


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
