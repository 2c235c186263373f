"""Run a job with the numba kernels: each image goes from its file to the batch while it is in cache."""

import functools
import importlib
import threading
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch

from preprocessors import codecs, timing
from preprocessors.codecs import memory
from preprocessors.cpu.copy import copy
from preprocessors.cpu.resample import resample
from preprocessors.cpu.taps import fill_reach
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, PIXEL_STRIDE, Encoded, Pixels, whole_origins
from preprocessors.ops.geometry import Filter
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.ops.window import LENGTH, RESIZED
from preprocessors.pipeline.backends.buffers import BufferPool, Images, dense_images, dense_views
from preprocessors.pipeline.backends.threads import Threads
from preprocessors.pipeline.planning.fuse import Pass
from preprocessors.pipeline.planning.job import Job, Launch
from preprocessors.simd import TAGS

_BLOCK_BYTES = 1 << 18  # of each intermediate image at a time, to stay in the L2 cache
_SHARE_BYTES = 1 << 21  # the least that is worth handing to another thread
_MOST_FILES = 8  # for a thread to take at a time
_COPIES = 3  # of a whole image, while it is decoded or user code has it
_STREAM_BYTES = 1 << 23  # a larger batch leaves the cache before anyone reads it


class OnCpu:
    device = torch.device("cpu")

    def __init__(self, decoding: codecs.Decoding, threads: Threads, pool: BufferPool) -> None:
        self.decoding, self.threads, self.pool = decoding, threads, pool

    def run(self, images: Encoded | Pixels, job: Job) -> tuple[Images, list[BadRow]]:
        if isinstance(images, Pixels) and images.device != self.device:
            raise ValueError(f"The images are on {images.device}. Pass that as device=.")
        form = job.form
        targets, size = dense_views(job.sizes, form.channels, form.dtype.itemsize, job.channels_last)
        if isinstance(images, Encoded):
            self._reserve_whole(job.sizes, size * _COPIES)
        buffer = torch.from_numpy(self.pool.take(size))
        targets[:, ADDRESS] += buffer.data_ptr()
        bad = self._write(images, job, targets, size)
        return dense_images(buffer.view(form.dtype), job.sizes, form.channels, job.channels_last), bad

    def holding_whole_images(self) -> memory.Reservation:
        """A block around steps that are not one job, so that a huge image counts until the last of them is done."""
        return self.reservations()()

    def decode_whole(self, work: Callable[[int, int], None], sizes: np.ndarray, pixel_bytes: int) -> None:
        """Call `work(row, row + 1)` for files of these sizes, whose pixels the caller goes on to hold."""
        self._reserve_whole(sizes, int(sizes.prod(axis=1).sum()) * pixel_bytes)
        reservation = self.reservations()

        def reserved(start: int, stop: int) -> None:
            with reservation():
                work(start, stop)

        self.threads.share(reserved, len(sizes), 1)

    def _reserve_whole(self, sizes: np.ndarray, size: int) -> None:
        """Only where one image takes most of `size`. Many alike are a batch, or a part that is small by design."""
        areas = sizes.prod(axis=1) if size > self.pool.limit.share else None
        memory.reserve(size if areas is not None and 2 * areas.max() >= areas.sum() else 0)

    def reservations(self, extra: int = 0) -> Callable[[], memory.Reservation]:
        """Makes the block in which any thread decodes a row and uses its pixels."""
        return functools.partial(memory.Reservation, self.pool.limit, extra, memory.is_reserved())

    def _write(self, images: Encoded | Pixels, job: Job, targets: np.ndarray, size: int) -> list[BadRow]:
        """Returns the rows that could not be decoded."""
        count, decode, grain = job.count, None, self._grain(images, job, size)
        if isinstance(images, Encoded):
            sources, origins, scratch = np.zeros((count, 6), np.int64), whole_origins(count), _Scratch(1, self.pool)
        else:
            sources, origins, scratch = images.views, images.origins, _Scratch(min(grain, count), self.pool)
        wires = job.wire(sources, targets, scratch.place)
        if isinstance(images, Encoded):
            decode = self.batch_decoder(images, job.launches[0], reach(job.launches[0]), wires[0][0], origins)
        edges = np.arange(0, count + scratch.block, scratch.block)
        kernels: list[tuple[Kernel, list[int]]] = []  # each with where its own rows start in every block
        for launch, views in zip(job.launches, wires, strict=True):
            streams = size >= _STREAM_BYTES and bool(views[1][:, ADDRESS].min() > 0)  # none of it goes to scratch
            kernel = bind(launch, *views, None if kernels else origins, streams)
            kernels.append((kernel, launch.rows.searchsorted(edges).tolist()))
        bad: list[BadRow] = []
        is_huge = decode is not None and scratch.size > self.pool.limit.share
        reservation, watch = self.reservations(scratch.size if is_huge else 0), timing.running.get()

        def run_some(start: int, stop: int) -> int:
            """As many blocks as are decoded at once. Returns the first that is not done."""
            began = perf_counter()
            try:
                end, _pixels = decode(start, stop) if decode else (stop, None)  # named, to outlive the kernels
            except BadImage as error:
                bad.append(BadRow(start, str(error)))
                return start + 1
            decoded, between = perf_counter(), scratch.memory(keep=not is_huge) if scratch.size else None
            address, step = (0, end - start) if between is None else (between.ctypes.data, 1)
            for turn in range(start, end, step):
                for kernel, bounds in kernels:
                    if bounds[turn] < bounds[turn + step]:
                        kernel(address, bounds[turn], bounds[turn + step])
            if watch:
                watch.add(timing.DECODE, decoded - began)
                watch.add(timing.KERNELS, perf_counter() - decoded)
            return end

        def work(start: int, stop: int) -> None:
            while start < stop:
                with reservation():
                    start = run_some(start, stop)

        with timing.stage(None):  # each thread counts its own
            self.threads.share(work, len(edges) - 1, max(grain // scratch.block, 1))
        return sorted(bad, key=lambda row: row.position)

    def _grain(self, images: Encoded | Pixels, job: Job, size: int) -> int:
        """How many rows a thread takes at a time."""
        if isinstance(images, Encoded):
            return self.files_at_a_time(job.count)
        if self.threads.count == 1:
            return job.count
        turns = 4 * self.threads.count
        cost = (size + int(images.sizes.prod(axis=1).sum())) * len(job.launches)
        return max(job.count * _SHARE_BYTES // cost, job.count // turns, 1)

    def files_at_a_time(self, count: int) -> int:
        """How many of `count` files a thread takes."""
        return count if self.threads.count == 1 else min(-(-count // (4 * self.threads.count)), _MOST_FILES)

    def batch_decoder(
        self, images: Encoded, launch: Launch, boxes: np.ndarray, views: np.ndarray, origins: np.ndarray
    ) -> Callable[..., tuple[int, np.ndarray | None]]:
        """As `_decoder`, for as many rows of a range as it can do at once. The function returns where it stopped."""
        one, channels = self._decoder(images, launch, boxes, views, origins), self.decoding.channels
        several = codecs.BatchDecoder(images.files, images.indexes, boxes, self.decoding, self.pool.limit.share)
        views[:], origins[:, :2] = dense_views(boxes[:, 2:], channels, 1, True)[0], boxes[:, :2]
        views[:, CHANNEL_STRIDE] = launch.stage.channels == channels

        def decode(start: int, stop: int, out: np.ndarray | None = None) -> tuple[int, np.ndarray | None]:
            end = start if self.decoding.draft else several.decode(start, stop, views[:, ADDRESS], out)
            return (end, None) if end > start else (start + 1, one(start))

        return decode

    def _decoder(
        self, images: Encoded, launch: Launch, boxes: np.ndarray, views: np.ndarray, origins: np.ndarray
    ) -> Callable[[int], np.ndarray]:
        """A function that decodes the box of one row, and notes where it is in `views` and `origins`."""
        decoding, files, indexes, channels = self.decoding, images.files, images.indexes, self.decoding.channels
        shrinks = _draft_shrinks(launch).tolist() if decoding.draft else [1] * len(images)
        channel_stride = int(launch.stage.channels == channels)

        def decode(row: int) -> np.ndarray:
            box = boxes[row].tolist()
            request = box, indexes[row], shrinks[row], int(images.headers[row, 2])
            pixels, *origin = codecs.decode_region(files[row], decoding, *request)
            height, width, _ = pixels.shape
            (top, left, rows, columns), (y, x, shrink) = box, origin
            covers = y * shrink <= top <= (y + height) * shrink - rows
            if not (covers and x * shrink <= left <= (x + width) * shrink - columns):
                raise BadImage("The file is smaller than the size that was stored with it. Pack the dataset again.")
            origins[row] = origin
            views[row] = pixels.ctypes.data, height, width, width * channels, channels, channel_stride
            return pixels

        return decode


class _Scratch:
    """Each thread's memory for the images between launches, for `block` rows at a time."""

    def __init__(self, block: int, pool: BufferPool) -> None:
        self.block, self.size = block, 0
        self._pool, self._kept = pool, threading.local()

    def memory(self, keep: bool) -> np.ndarray:
        if not keep:
            return self._pool.take(self.size)
        if not hasattr(self._kept, "memory"):
            self._kept.memory = self._pool.take(self.size)
        return self._kept.memory

    def place(self, rows: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        largest = max(int(sizes.max()), 64)
        self.block = min(max(_BLOCK_BYTES // largest, 1), self.block)
        self.size = (int(slots.max()) + 1) * self.block * largest
        return -largest * (slots * self.block + rows % self.block)


def bind(launch: Launch, sources: np.ndarray, targets: np.ndarray, origins: np.ndarray | None, streams: bool) -> Kernel:
    stage = launch.stage
    if not isinstance(stage, Pass):
        module = importlib.import_module(f"preprocessors.cpu.{stage.op.kernel}")
        return module.bind(Work(stage.op, stage.source, sources, targets, launch.params))
    origins = whole_origins(len(sources)) if origins is None else origins
    return bind_pass(stage, launch.params, sources, targets, origins, streams)


def bind_pass(
    stage: Pass, windows: np.ndarray, sources: np.ndarray, targets: np.ndarray, origins: np.ndarray, streams: bool
) -> Kernel:
    if (
        stage.resample is None
        and targets[0, PIXEL_STRIDE] == sources[0, PIXEL_STRIDE] == 1 == sources[:, PIXEL_STRIDE].max()
    ):
        options = stage.settings[2], TAGS[stage.source], TAGS[stage.dtype], streams
        return functools.partial(copy, sources, origins, targets, windows, stage.colours, *options)
    tags = TAGS[stage.source], TAGS[stage.middle], TAGS[stage.dtype]
    return functools.partial(
        resample, sources, origins, targets, windows, stage.colours, *stage.settings, *tags, streams
    )


def reach(launch: Launch) -> np.ndarray:
    """The box (N, 4) of each source that a Pass reads."""
    assert isinstance(launch.stage, Pass)
    return reach_of(launch.stage, launch.params)


def reach_of(stage: Pass, windows: np.ndarray) -> np.ndarray:
    boxes = np.empty((windows.shape[1], 4), np.int64)
    fill_reach(windows, *stage.settings[::2], boxes)
    return boxes


def _draft_shrinks(launch: Launch) -> np.ndarray:
    """How many times smaller each JPEG may be decoded, so that the filter still has detail to average."""
    assert isinstance(launch.stage, Pass)
    filter, antialias, _ = launch.stage.settings
    if not antialias or filter < Filter.BILINEAR:
        return np.ones(len(launch.makes), np.int64)
    scales = (launch.params[LENGTH] / launch.params[RESIZED]).min(axis=1)
    return 2 ** np.log2(np.clip(scales / 1.25, 1, 8)).astype(np.int64)
