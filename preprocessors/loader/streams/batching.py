"""Shuffle a stream's chunks in a bounded buffer, and cut them into batches."""

from collections.abc import Iterable, Iterator

import numpy as np

from preprocessors.loader.streams.base import Buffer, Chunk

_BORROWED_BYTES = 128 << 20  # More is copied, since the stream may be waiting for its memory.


def shuffled(chunks: Iterable[Chunk], buffer: Buffer, key: int) -> Iterator[Chunk]:
    """One bufferful is given out while the next fills, row for row, so that the caller waits only for the first."""
    rng = np.random.default_rng(key % 2**64)
    draining: list[Chunk] = []
    filling: list[Chunk] = []
    rows = nbytes = 0
    for chunk in filter(len, chunks):
        if draining and buffer.refusal:
            raise ValueError(buffer.refusal)
        rows, nbytes = rows + len(chunk), nbytes + chunk.nbytes
        filling.append(chunk if nbytes <= _BORROWED_BYTES else chunk.copied())
        if (rows >= buffer.rows and len(filling) >= buffer.chunks) or nbytes >= buffer.nbytes:
            yield from draining
            draining, filling, rows, nbytes = [_mixed(filling, rng)], [], 0, 0
        if draining and not buffer.refusal:
            yield draining[0][: len(chunk)]
            draining = [draining[0][len(chunk) :]]
    if rest := [chunk for chunk in draining + filling if len(chunk)]:
        yield _mixed(rest, rng)


def batched(chunks: Iterable[Chunk], size: int, drop_last: bool) -> Iterator[Chunk]:
    parts: list[Chunk] = []
    missing = size
    for chunk in chunks:
        start = 0
        while start < len(chunk):
            parts.append(chunk[start : start + missing])
            start, missing = start + missing, missing - len(parts[-1])
            if not missing:
                yield _joined(parts)
                parts, missing = [], size
    if parts and not drop_last:
        yield _joined(parts)


def _mixed(chunks: list[Chunk], rng: np.random.Generator) -> Chunk:
    whole = _joined(chunks)
    return whole[rng.permutation(len(whole))]


def _joined(chunks: list[Chunk]) -> Chunk:
    return chunks[0].joined(chunks[1:]) if chunks[1:] else chunks[0]
