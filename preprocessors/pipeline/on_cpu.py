"""Run launches with the numba kernels: each image goes from its file to the batch while it is in cache."""

import threading

import numpy as np
import torch

from preprocessors import codecs
from preprocessors.cpu.resample import resample
from preprocessors.cpu.simd import TAGS
from preprocessors.cpu.taps import fill_reach
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, Encoded, Pixels
from preprocessors.ops.geometry import Filter
from preprocessors.ops.window import LENGTH, RESIZED
from preprocessors.pipeline.buffers import BufferPool, Images, dense_images, dense_views
from preprocessors.pipeline.fuse import Launch
from preprocessors.pipeline.threads import Threads

_BLOCK_BYTES = 1 << 18  # of intermediate images at a time, to stay in the L2 cache
_SHARE_BYTES = 1 << 21  # the least output worth handing to another thread
_STREAM_BYTES = 1 << 23  # a larger batch leaves the cache before anyone reads it


class OnCpu:
    device = torch.device("cpu")

    def __init__(self, decoding: codecs.Decoding, threads: Threads, pool: BufferPool) -> None:
        self.decoding, self.threads, self.pool = decoding, threads, pool

    def run(self, images: Encoded | Pixels, launches: list[Launch], channels_last: bool) -> tuple[Images, list[BadRow]]:
        """The result has a place for every row, with garbage in those of the bad ones."""
        last, sizes = launches[-1].fused, launches[-1].window.sizes
        targets, size = dense_views(sizes, last.channels, last.dtype.itemsize, channels_last)
        buffer = torch.from_numpy(self.pool.take(size))
        targets[:, ADDRESS] += buffer.data_ptr()
        bad = self.write(images, launches, targets, size)
        return dense_images(buffer.view(last.dtype), sizes, last.channels, channels_last), bad

    def write(self, images: Encoded | Pixels, launches: list[Launch], targets: np.ndarray, size: int) -> list[BadRow]:
        """Run into `targets`, which are views of `size` bytes in all."""
        count, encoded = len(images), isinstance(images, Encoded)
        whole = np.zeros((count, 3), np.int64)
        whole[:, 2] = 1
        if isinstance(images, Encoded):
            sources, origins = np.empty((count, 6), np.int64), whole.copy()
        elif images.device == self.device:
            sources, origins = images.views, whole if images.frames is None else images.origins
        else:
            raise ValueError(f"The images are on {images.device}. Pass that as device=.")
        channels = self.decoding.channels if isinstance(images, Encoded) else images.channels
        between, block, scratch_bytes = _plan_scratch(launches[:-1], 1 if encoded else count)
        calls = []
        for launch, source, target in zip(launches, [sources, *between], [*between, targets], strict=True):
            fused = launch.fused
            if fused.channels != channels and not (encoded and not calls):
                source = broadcast(source)
            tags = TAGS[fused.source], TAGS[fused.middle], TAGS[fused.dtype]
            streams = target is targets and size >= _STREAM_BYTES
            calls.append((source, origins, target, launch.window.table, fused.colours, *fused.settings, *tags, streams))
            origins, channels = whole, fused.channels
        bad: list[BadRow] = []
        decode = self.decoder(images, launches[0], *calls[0][:2]) if isinstance(images, Encoded) else None
        local = threading.local()

        def work(start: int, stop: int) -> None:
            if scratch_bytes and not hasattr(local, "scratch"):
                local.scratch = torch.from_numpy(self.pool.take(scratch_bytes))
            scratch = local.scratch.data_ptr() if scratch_bytes else 0
            for first in range(start, stop, block):
                try:
                    _pixels = decode and decode(first)  # named, to live until the kernels have read them
                except BadImage as error:
                    bad.append(BadRow(first, str(error)))
                    continue
                for arguments in calls:
                    resample(*arguments, scratch, first, min(first + block, stop))

        grain = count
        if self.threads.count > 1:
            cost = size if encoded else size + int(images.sizes.prod(axis=1).sum())
            grain = 1 if encoded else max(count * _SHARE_BYTES // cost, count // (4 * self.threads.count), 1)
        self.threads.share(work, count, grain)
        return sorted(bad, key=lambda row: row.position)

    def decoder(self, images: Encoded, launch: Launch, views: np.ndarray, origins: np.ndarray):  # type: ignore[no-untyped-def]
        """A function that decodes what `launch` reads of one row, and notes where it is in `views` and `origins`."""
        decoding, files, indexes, channels = self.decoding, images.files, images.indexes, self.decoding.channels
        shrinks = draft_shrinks(launch) if decoding.draft else np.ones(len(images), np.int64)
        requests = list(zip(reach(launch, shrinks).tolist(), shrinks.tolist(), strict=True))
        channel_stride = int(launch.fused.channels == channels)

        def decode(row: int) -> np.ndarray:
            box, shrink = requests[row]
            pixels, *origin = codecs.decode_region(files[row], decoding, box, indexes[row], shrink)
            height, width, _ = pixels.shape
            origins[row] = origin
            views[row] = pixels.ctypes.data, height, width, width * channels, channels, channel_stride
            return pixels

        return decode


def reach(launch: Launch, shrinks: np.ndarray) -> np.ndarray:
    """The box (N, 4) of each source that a launch reads."""
    boxes = np.empty((len(shrinks), 4), np.int64)
    fill_reach(launch.window.table, int(launch.fused.border), boxes)
    return boxes


def draft_shrinks(launch: Launch) -> np.ndarray:
    """How many times smaller each JPEG may be decoded, so that the filter still has detail to average."""
    table = launch.window.table
    if not launch.fused.antialias or launch.fused.filter < Filter.BILINEAR:
        return np.ones(table.shape[1], np.int64)
    scales = (table[LENGTH] / table[RESIZED]).min(axis=1)
    return 2 ** np.log2(np.clip(scales / 1.25, 1, 8)).astype(np.int64)


def broadcast(views: np.ndarray) -> np.ndarray:
    """Views of grey images that repeat them in every channel, as Normalize does."""
    views = views.copy()
    views[:, CHANNEL_STRIDE] = 0
    return views


def _plan_scratch(launches: list[Launch], most: int) -> tuple[list[np.ndarray], int, int]:
    """Views for the images between launches, the rows to run at a time, and the scratch bytes that they need."""
    if not launches:
        return [], most, 0
    between, slot = [], 0
    for fused, window in launches:
        between.append(dense_views(window.sizes, fused.channels, fused.dtype.itemsize, False)[0])
        slot = max(slot, int(window.sizes.prod(axis=1).max()) * fused.channels * fused.dtype.itemsize)
    slot += -slot % 64
    block = min(max(_BLOCK_BYTES // slot, 1), most)
    for turn, views in enumerate(between):  # any `block` adjacent rows get different slots
        views[:, ADDRESS] = -slot * (np.arange(len(views)) % block + turn % 2 * block)
    return between, block, 2 * block * slot
