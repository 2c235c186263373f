"""Run a job with the numba kernels: each image goes from its file to the batch while it is in cache."""

import functools
import importlib
import threading
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch

from preprocessors import codecs, timing
from preprocessors.cpu.copy import copy
from preprocessors.cpu.resample import resample
from preprocessors.cpu.simd import TAGS
from preprocessors.cpu.taps import fill_reach
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, PIXEL_STRIDE, Encoded, Pixels, whole_origins
from preprocessors.ops.geometry import Filter
from preprocessors.ops.pixels import Work
from preprocessors.ops.window import LENGTH, RESIZED
from preprocessors.pipeline.backends.buffers import BufferPool, Images, dense_images, dense_views
from preprocessors.pipeline.backends.threads import Threads
from preprocessors.pipeline.planning.fuse import Pass
from preprocessors.pipeline.planning.job import Job, Launch

_BLOCK_BYTES = 1 << 18  # of each intermediate image at a time, to stay in the L2 cache
_SHARE_BYTES = 1 << 21  # the least that is worth handing to another thread
_MOST_FILES = 8  # for a thread to take at a time
_STREAM_BYTES = 1 << 23  # a larger batch leaves the cache before anyone reads it

Kernel = Callable[[int, int, int], None]  # takes the scratch address, and the first and last row


class OnCpu:
    device = torch.device("cpu")

    def __init__(self, decoding: codecs.Decoding, threads: Threads, pool: BufferPool) -> None:
        self.decoding, self.threads, self.pool = decoding, threads, pool

    def run(self, images: Encoded | Pixels, job: Job) -> tuple[Images, list[BadRow]]:
        if isinstance(images, Pixels) and images.device != self.device:
            raise ValueError(f"The images are on {images.device}. Pass that as device=.")
        form = job.form
        targets, size = dense_views(job.sizes, form.channels, form.dtype.itemsize, job.channels_last)
        buffer = torch.from_numpy(self.pool.take(size))
        targets[:, ADDRESS] += buffer.data_ptr()
        bad = self._write(images, job, targets, size)
        return dense_images(buffer.view(form.dtype), job.sizes, form.channels, job.channels_last), bad

    def _write(self, images: Encoded | Pixels, job: Job, targets: np.ndarray, size: int) -> list[BadRow]:
        count, decode = job.count, None
        if isinstance(images, Encoded):
            sources, origins = np.zeros((count, 6), np.int64), whole_origins(count)
            grain = count if self.threads.count == 1 else min(-(-count // (4 * self.threads.count)), _MOST_FILES)
        else:
            sources, origins, grain = images.views, images.origins, count
            if self.threads.count > 1:
                cost = (size + int(images.sizes.prod(axis=1).sum())) * len(job.launches)
                grain = max(count * _SHARE_BYTES // cost, count // (4 * self.threads.count), 1)
        scratch = _Scratch(1 if isinstance(images, Encoded) else min(grain, count))
        wires = job.wire(sources, targets, scratch.place)
        if isinstance(images, Encoded):
            decode = self._run_decoder(images, job.launches[0], wires[0][0], origins)
        block = scratch.block
        edges = np.arange(0, count + block, block)
        kernels: list[tuple[Kernel, list[int]]] = []
        for launch, views in zip(job.launches, wires, strict=True):
            streams = size >= _STREAM_BYTES and bool(views[1][:, ADDRESS].min() > 0)  # none of it goes to scratch
            kernel = _bind(launch, *views, None if kernels else origins, streams)
            kernels.append((kernel, launch.rows.searchsorted(edges).tolist()))
        bad: list[BadRow] = []
        local, watch = threading.local(), timing.running.get()

        def work(start: int, stop: int) -> None:
            if scratch.size and not hasattr(local, "memory"):
                local.memory = torch.from_numpy(self.pool.take(scratch.size))
            address = local.memory.data_ptr() if scratch.size else 0
            began, decoding = perf_counter(), 0.0
            while start < stop:
                before = perf_counter()
                try:
                    end, _pixels = decode(start, stop) if decode else (stop, None)  # named, to outlive the kernels
                except BadImage as error:
                    bad.append(BadRow(start, str(error)))
                    start += 1
                    continue
                decoding += perf_counter() - before
                step = 1 if scratch.size else end - start
                for turn in range(start, end, step):
                    for kernel, bounds in kernels:
                        if bounds[turn] < bounds[turn + step]:
                            kernel(address, bounds[turn], bounds[turn + step])
                start = end
            if watch:
                watch.add(timing.DECODE, decoding)
                watch.add(timing.KERNELS, perf_counter() - began - decoding)

        with timing.stage(None):  # each thread counts its own
            self.threads.share(work, len(edges) - 1, max(grain // block, 1))
        return sorted(bad, key=lambda row: row.position)

    def _run_decoder(
        self, images: Encoded, launch: Launch, views: np.ndarray, origins: np.ndarray
    ) -> Callable[[int, int], tuple[int, np.ndarray | None]]:
        """As `decoder`, for as many rows of a range as it can do at once. The function returns where it stopped."""
        one, boxes, channels = self.decoder(images, launch, views, origins), reach(launch), self.decoding.channels
        runs, addresses = codecs.Runs(images.files, images.indexes, boxes, self.decoding), views[:, ADDRESS]
        views[:], origins[:, :2] = dense_views(boxes[:, 2:], channels, 1, True)[0], boxes[:, :2]
        views[:, CHANNEL_STRIDE] = launch.stage.channels == channels

        def decode(start: int, stop: int) -> tuple[int, np.ndarray | None]:
            end = start if self.decoding.draft else runs.decode(start, stop, addresses)
            return (end, None) if end > start else (start + 1, one(start))

        return decode

    def decoder(
        self, images: Encoded, launch: Launch, views: np.ndarray, origins: np.ndarray
    ) -> Callable[[int], np.ndarray]:
        """A function that decodes what `launch` reads of one row, and notes where it is in `views` and `origins`."""
        decoding, files, indexes, channels = self.decoding, images.files, images.indexes, self.decoding.channels
        shrinks = _draft_shrinks(launch).tolist() if decoding.draft else [1] * len(images)
        boxes, channel_stride = reach(launch).tolist(), int(launch.stage.channels == channels)

        def decode(row: int) -> np.ndarray:
            request = boxes[row], indexes[row], shrinks[row], int(images.headers[row, 2])
            pixels, *origin = codecs.decode_region(files[row], decoding, *request)
            height, width, _ = pixels.shape
            (top, left, rows, columns), (y, x, shrink) = boxes[row], origin
            covers = y * shrink <= top <= (y + height) * shrink - rows
            if not (covers and x * shrink <= left <= (x + width) * shrink - columns):
                raise BadImage("The file is smaller than the size that was stored with it. Pack the dataset again.")
            origins[row] = origin
            views[row] = pixels.ctypes.data, height, width, width * channels, channels, channel_stride
            return pixels

        return decode


class _Scratch:
    """One thread's memory for the images between launches, for `block` rows at a time."""

    def __init__(self, block: int) -> None:
        self.block, self.size = block, 0

    def place(self, rows: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        largest = max(int(sizes.max()), 64)
        self.block = min(max(_BLOCK_BYTES // largest, 1), self.block)
        self.size = (int(slots.max()) + 1) * self.block * largest
        return -largest * (slots * self.block + rows % self.block)


def _bind(
    launch: Launch, sources: np.ndarray, targets: np.ndarray, origins: np.ndarray | None, streams: bool
) -> Kernel:
    stage = launch.stage
    if not isinstance(stage, Pass):
        module = importlib.import_module(f"preprocessors.cpu.{stage.op.kernel}")
        return module.bind(Work(stage.op, stage.source, sources, targets, launch.params))
    origins = whole_origins(len(sources)) if origins is None else origins
    if stage.resample is None and (sources[:, PIXEL_STRIDE] == 1).all() and targets[0, PIXEL_STRIDE] == 1:
        options = stage.settings[2], TAGS[stage.source], TAGS[stage.dtype], streams
        return functools.partial(copy, sources, origins, targets, launch.params, stage.colours, *options)
    tags = TAGS[stage.source], TAGS[stage.middle], TAGS[stage.dtype]
    return functools.partial(
        resample, sources, origins, targets, launch.params, stage.colours, *stage.settings, *tags, streams
    )


def reach(launch: Launch) -> np.ndarray:
    """The box (N, 4) of each source that a Pass reads."""
    assert isinstance(launch.stage, Pass)
    boxes = np.empty((len(launch.makes), 4), np.int64)
    fill_reach(launch.params, launch.stage.settings[2], boxes)
    return boxes


def _draft_shrinks(launch: Launch) -> np.ndarray:
    """How many times smaller each JPEG may be decoded, so that the filter still has detail to average."""
    assert isinstance(launch.stage, Pass)
    filter, antialias, _ = launch.stage.settings
    if not antialias or filter < Filter.BILINEAR:
        return np.ones(len(launch.makes), np.int64)
    scales = (launch.params[LENGTH] / launch.params[RESIZED]).min(axis=1)
    return 2 ** np.log2(np.clip(scales / 1.25, 1, 8)).astype(np.int64)
