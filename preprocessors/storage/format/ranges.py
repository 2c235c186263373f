"""Fetch and verify some rows of a remote shard, without the rest of it."""

import contextlib
import mmap
import os
import struct
import threading

import numpy as np
import pyarrow as pa

from preprocessors import files
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import ShardInfo
from preprocessors.storage.format.shards import TRAILER, ShardReader, changed_while_open, fetching

_PADDING = 64  # the most that Arrow leaves between buffers


class ShardRanges:
    """Puts what the rows need at its place in an empty image of the file, which is then read as any shard is.

    A row has a few bytes in each of many buffers. To save requests, the smallest buffers are fetched whole and kept,
    as far as `spare_bytes` goes.
    """

    def __init__(self, directory: Directory, info: ShardInfo, layout: BufferLayout, spare_bytes: int) -> None:
        self._directory, self._info, self._layout, self._spare_bytes = directory, info, layout, spare_bytes
        self._reader = files.RangeReader(files.join_uri(directory.path, info.file))
        self._description: list[tuple[int, bytes]] = []  # all that pyarrow reads on opening it, by position
        self._buffers: list[tuple[int, bytes]] | None = None
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may find one held

    def rows(self, start: int, stop: int) -> tuple[ShardReader, list[int]]:
        """The shard with only these rows in it, and those of them that are damaged."""
        image, shard = self._opened()
        reach = {-1: (start, stop)}  # for each step of offsets, the items that they lead to
        for step, (parent, scale, bits, is_offsets) in enumerate(self._layout.steps.tolist()):
            (begin, end), (first, last) = shard.extents[step], reach.get(parent, (0, 0))
            items = (end - begin) * 8 // bits
            first, last = first * scale, min(last * scale + is_offsets, items)
            if first < last:
                data = self._load(image, begin + first * bits // 8, begin - (-last * bits // 8))
                if is_offsets:  # Damaged ones must not hide the rows beside theirs.
                    offsets = np.frombuffer(data, f"<i{bits // 8}")
                    reach[step] = max(0, int(offsets.min())), int(offsets.max())
        checksums = shard.extents[-1][0]
        self._load(image, checksums + 8 * start, checksums + 8 * stop)
        return shard, shard.damaged(start, stop).tolist()

    def buffer(self, step: int) -> bytes:
        """All of one, which is not verified."""
        image, shard = self._opened()
        return self._load(image, *shard.extents[step])

    def _opened(self) -> tuple[mmap.mmap, ShardReader]:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._buffers is None:
                self._fetch_small_parts()
        image = self._image(self._description)
        return image, ShardReader(pa.py_buffer(image), self._directory, self._info, self._layout)

    def _fetch_small_parts(self) -> None:
        end = self._info.bytes - TRAILER
        trailer = self._fetch(end, end + TRAILER)
        start = max(0, end - int.from_bytes(trailer[:4], "little"))
        description = [(start, (footer := self._fetch(start, end)) + trailer)]
        with contextlib.suppress(struct.error):  # Opening it says what is wrong.
            at, size = _first_batch(footer)
            description.append((min(at, end), self._fetch(min(at, end), min(at + size, end))))
        image = pa.py_buffer(self._image(description))
        extents = ShardReader(image, self._directory, self._info, self._layout, has_bitmaps=False).extents
        bitmaps = [extents[step] for key, step in self._layout.step.items() if key[-1] == "validity"]
        room, small = self._spare_bytes, []
        for start, stop in sorted(set(extents) - set(bitmaps), key=lambda extent: extent[1] - extent[0]):
            if (room := room - (stop - start)) >= 0:
                small.append((start, stop))
        buffers = [(start, self._fetch(start, stop)) for start, stop in _joined(bitmaps + small)]
        description += [(start, _within(buffers, start, stop) or b"") for start, stop in bitmaps]
        self._description, self._buffers = description, buffers

    def _image(self, parts: list[tuple[int, bytes]]) -> mmap.mmap:
        """Its pages take memory only once they are used."""
        image = mmap.mmap(-1, self._info.bytes)
        for start, data in parts:
            image[start : start + len(data)] = data
        return image

    def _load(self, image: mmap.mmap, start: int, stop: int) -> bytes:
        image[start:stop] = data = _within(self._buffers or [], start, stop) or self._fetch(start, stop)
        return data

    def _fetch(self, start: int, stop: int) -> bytes:
        with fetching(self._directory, self._info):
            data = self._reader.read(start, stop) if start < stop else b""
        if len(data) != stop - start:
            raise changed_while_open(self._directory, self._info)
        return data


def _first_batch(footer: bytes) -> tuple[int, int]:
    """The position and size of its metadata, which pyarrow does not tell. See Footer and Block in Arrow's File.fbs."""
    (table,) = struct.unpack_from("<I", footer)
    fields = table - struct.unpack_from("<i", footer, table)[0]
    pointer = table + struct.unpack_from("<H", footer, fields + 10)[0]  # to the fourth field, recordBatches
    blocks = pointer + struct.unpack_from("<I", footer, pointer)[0]
    return struct.unpack_from("<QI", footer, blocks + 4)


def _joined(extents: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(extent for extent in extents if extent[0] < extent[1]):
        if joined and start <= joined[-1][1] + _PADDING:
            start, before = joined.pop()
            stop = max(stop, before)
        joined.append((start, stop))
    return joined


def _within(parts: list[tuple[int, bytes]], start: int, stop: int) -> bytes | None:
    return next((data[start - at : stop - at] for at, data in parts if at <= start and stop <= at + len(data)), None)
