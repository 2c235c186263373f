"""Find the headers and seek indexes of files that were read from a pack, and have travelled without them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.images import Encoded
from preprocessors.storage.format import kernels
from preprocessors.storage.format.columns import ENCODED
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import DatasetError, Manifest, ShardInfo, open_dataset
from preprocessors.storage.format.native import HASH
from preprocessors.storage.format.shards import ShardReader

_MOST_KEPT = 8192  # maps, an eighth of what Linux allows a process by default
_KEPT_SECONDS = 60  # A map holds the disk space of a deleted pack, and Ray's workers outlive their jobs.

_open: weakref.WeakValueDictionary[str, ShardReader] = weakref.WeakValueDictionary()  # by digest


def open_shard(directory: Directory, info: ShardInfo, layout: BufferLayout) -> ShardReader:
    """For as long as the caller holds it, lookups use it too. They never download a remote one themselves."""
    shard = _open[info.digest] = ShardReader.open(directory, info, layout)
    return shard


def kept_shards(directory: Directory, fingerprint: str) -> tuple[Manifest, Callable[[int], ShardReader]]:
    """The manifest, and a way to open a local shard by its number, for tasks that each read from many of them."""
    pack = _pack(directory.path, fingerprint) or _Pack(directory)  # which raises the cause
    if pack.manifest.fingerprint != fingerprint:
        raise DatasetError(f"The dataset {directory} was replaced while in use. Open it again.")
    infos = pack.manifest.shards
    return pack.manifest, lambda number: pack.shard(number) or ShardReader.open(directory, infos[number], pack.layout)


class Packs(NamedTuple):
    """Where some rows may have come from. A row's id only says where to look: its checksum decides."""

    known: tuple[tuple[str, str], ...] = ()  # the path and fingerprint of each

    def encoded(self, cells: Any, row_ids: Any, decoding: codecs.Decoding) -> Encoded | None:
        """The files, with an index for each that a pack has. None if there is no such file, or one is bad."""
        ids = np.asarray(row_ids)
        if not self.known or ids.dtype.kind not in "iu" or ids.shape != (len(cells),):
            return None
        if not all(isinstance(cell, bytes | memoryview) for cell in cells):
            return None
        found: dict[int, tuple[Any, Any]] = {}
        for pack in filter(None, (_pack(*each) for each in self.known)):
            pack.find(cells, ids.astype(np.int64), found)
        if not found:
            return None
        try:
            rows = [found.get(i) or (codecs.read_header(cell, decoding), None) for i, cell in enumerate(cells)]
        except BadImage:
            return None
        headers = np.array([header for header, _ in rows], np.int64)
        if (headers[:, 0] * headers[:, 1] > decoding.max_pixels).any():
            return None
        return Encoded(cells, headers, [index for _, index in rows])


class _Pack:
    def __init__(self, directory: Directory) -> None:
        self._directory, self.manifest = directory, open_dataset(directory)
        self._starts, self.layout = self.manifest.starts, BufferLayout(self.manifest.columns)
        self._kept: dict[int, ShardReader | None] = {}

    def find(self, cells: Sequence[Any], ids: np.ndarray, found: dict[int, tuple[Any, Any]]) -> None:
        """Add the header and index of each cell that is its row's file, by its position."""
        inside = np.flatnonzero((ids >= 0) & (ids < self._starts[-1]))
        numbers = self._starts.searchsorted(ids, "right") - 1
        shards = {number: self.shard(number) for number in set(numbers[inside].tolist())}
        for name in (column.name for column in self.manifest.columns if column.kind.encoding == ENCODED):
            left = {i: shard for i in inside.tolist() if i not in found and (shard := shards[numbers[i]])}
            if not left:
                return
            places, step = list(left), self.layout.step
            arrays = [np.frombuffer(cells[i], np.uint8) for i in places]
            headers, spans = kernels.identify(
                ids[places] - self._starts[numbers[places]],
                np.array([shard.address for shard in left.values()]),
                np.array([(array.__array_interface__["data"][0], len(array)) for array in arrays]),
                self.layout.steps,
                np.array([[step[name, "data", "values"], step[name, "header", "item", "values"], 0]]),
                HASH,
            )
            index = step[name, "index", "values"]
            for (i, shard), header, (start, stop) in zip(
                left.items(), headers.tolist(), spans[index].tolist(), strict=True
            ):
                if header[0]:  # A copy, since the shard is checked for changes only now.
                    found[i] = header, bytes(shard.memory[index][start:stop]) or None

    def shard(self, number: int) -> ShardReader | None:
        info = self.manifest.shards[number]
        shard = _open.get(info.digest) or self._kept.get(number)
        with contextlib.suppress(DatasetError, OSError):  # The rows are whole without it.
            if not (shard or self._directory.remote or number in self._kept or len(self._kept) >= _MOST_KEPT):
                self._kept[number] = None
                shard = self._kept[number] = ShardReader.open(self._directory, info, self.layout)
            if shard:
                shard.check_unchanged()
            return shard
        return None


@functools.cache
def _pack(path: str, fingerprint: str) -> _Pack | None:
    """None if this node cannot see it, or it has been replaced."""
    forget = threading.Timer(_KEPT_SECONDS, _pack.cache_clear)
    forget.daemon = True
    forget.start()
    with contextlib.suppress(DatasetError, OSError, ValueError):
        pack = _Pack(Directory(path))
        return pack if pack.manifest.fingerprint == fingerprint else None
    return None
