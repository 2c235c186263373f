"""Remember the headers and JPEG seek indexes of files that are not packed."""

import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from preprocessors import codecs, files
from preprocessors.codecs.jpeg import BlankIndex, blank_index
from preprocessors.images import Encoded

_ENTRY_BYTES = 350  # what Python needs to remember a file, besides its index
_Index = bytes | BlankIndex | None


class IndexedFile(NamedTuple):
    data: bytes
    header: codecs.Header
    seek_index: _Index


def to_encoded(images: Sequence[IndexedFile]) -> Encoded:
    data, headers, indexes = zip(*images, strict=True) if images else ((), (), ())
    return Encoded(list(data), np.array(headers, np.int64).reshape(-1, 3), list(indexes))


class SeekIndexCache:
    def __init__(self, decoding: codecs.Decoding, capacity: int) -> None:
        self._decoding = decoding
        self._capacity = self._room = capacity
        self._known: dict[Hashable, tuple[int, codecs.Header, _Index]] = {}
        self._lock = threading.Lock()
        self._news: list[Hashable] | None = None  # in a forked process, the keys that its parent does not know

    def __reduce__(self) -> tuple[Any, ...]:
        return SeekIndexCache, (self._decoding, self._capacity)

    def open(self, key: Hashable, file: Any) -> IndexedFile:
        """`file` is a path or bytes. Raises BadImage."""
        data = files.read_file(file) if isinstance(file, str | os.PathLike) else bytes(file)
        stamp = xxhash.xxh3_64_intdigest(data)  # A few microseconds. Unlike a time stamp, it cannot miss a change.
        known = self._known.get(key)
        if known is not None and known[0] == stamp:
            _, header, index = known
            if not isinstance(index, BlankIndex):
                return IndexedFile(data, header, index)
            index = index.written() or codecs.build_index(data)  # It may not have been decoded, or not by us.
        else:
            header = codecs.read_header(data, self._decoding)
            if known is None and self._room <= 0:
                return IndexedFile(data, header, None)
            index = blank_index(data)
        self._remember(key, stamp, header, index)
        return IndexedFile(data, header, index)

    def share(self, processes: int) -> None:
        """Called in each of several forked processes, which together keep to the capacity."""
        self._room, self._news = self._room // processes, []

    def take_news(self) -> list[Any]:
        """In a forked process: what it has found out since the last call, for its parent to `learn`."""
        news, self._news = self._news or [], []
        return [(key, *self._known[key]) for key in news if key in self._known]

    def learn(self, news: list[Any]) -> None:
        """So that the processes of the next pass are forked with them."""
        for entry in news:
            self._remember(*entry)

    def _remember(self, key: Hashable, stamp: int, header: codecs.Header, index: _Index) -> None:
        # Never waiting means that a lock which was held during a fork cannot hang the child.
        if not self._lock.acquire(blocking=False):
            return
        try:
            if outdated := self._known.pop(key, None):
                self._room += _ENTRY_BYTES + len(outdated[2] or b"")
            self._room -= _ENTRY_BYTES + len(index or b"")
            if self._room >= 0:
                self._known[key] = stamp, header, index
                if self._news is not None:
                    self._news.append(key)
        finally:
            self._lock.release()
