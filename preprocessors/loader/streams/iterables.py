"""The rows of a `Stream`, such as a generator or an IterableDataset, for a Loader."""

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from PIL import Image

from preprocessors import timing
from preprocessors.errors import BadImage
from preprocessors.loader.batches import BatchMaker, Loaded, Request
from preprocessors.loader.processes import Processes
from preprocessors.loader.ranks import in_group
from preprocessors.loader.streams.base import WHOLE, Buffer, Chunk, ChunkStream, Opened
from preprocessors.loader.transport import InSlot, Slots
from preprocessors.ops.rng import digest
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.generators import seed_generators
from preprocessors.processing import Batch, BatchProcessor
from preprocessors.sources import Stream
from preprocessors.storage.writing.rows import stamp_of
from preprocessors.targets import undeclared

_ROWS, _AHEAD = 32, 8  # in a chunk; and the chunks that a reading process makes before they are asked for
_STAMP_BYTES = 3  # of an identity. The others are the row's number.
_CHUNK_BYTES = 8 << 20
_ROW_BYTES = 512  # besides its images
_REFUSAL = (
    f"The iterable is longer than the shuffle's buffer of {WHOLE.nbytes / 2**20:.0f} MiB or {WHOLE.rows:,} rows. If it "
    "is sorted by class, batches would have few classes. Pack it for a full shuffle, or accept a shuffle of "
    "shuffle_buffer= rows at a time."
)
_CHANGED = (
    "The iterable gives other rows than when the state was saved, from row {} on, so the rest of that epoch cannot be "
    "told from what it has had. Seed the iterable as it was then, or use set_epoch() to start an epoch afresh."
)


@dataclass(frozen=True, eq=False)
class RowChunk(Chunk):
    rows: np.ndarray  # of objects: each row, or why it is bad
    identities: np.ndarray
    nbytes: int

    @property
    def numbers(self) -> np.ndarray:
        return self.identities >> 8 * _STAMP_BYTES

    def __getitem__(self, places: slice | np.ndarray) -> "RowChunk":
        rows = self.rows[places]
        return RowChunk(rows, self.identities[places], self.nbytes * len(rows) // max(1, len(self)))

    def joined(self, others: Sequence["RowChunk"]) -> "RowChunk":
        rows, identities, nbytes = zip(
            *((each.rows, each.identities, each.nbytes) for each in (self, *others)), strict=True
        )
        return RowChunk(np.concatenate(rows), np.concatenate(identities), sum(nbytes))

    def copied(self) -> "RowChunk":
        return self


class RowStream(ChunkStream):
    """An IterableDataset is read in one forked process, and any other iterable on the loop's thread."""

    def __init__(self, stream: Stream, may_fork: bool) -> None:
        super().__init__(stream.options)
        self.stream, self._forks = stream, may_fork and stream.runs_user_code
        self.classes, self.seek_indexes = stream.classes, stream.seek_indexes
        with contextlib.suppress(TypeError, NotImplementedError):  # A DataLoader asks its dataset, which may have none.
            self.count = len(stream.location)

    @property
    def item_form(self) -> Any:
        return self.stream.item_form

    def fitted(self, processor: BatchProcessor) -> BatchProcessor:
        return processor.for_data(undeclared.moving(self.options.targets), self.stream.targets, self.stream.mode, False)

    def maker(self, processor: BatchProcessor) -> BatchMaker:
        self._pipeline = processor.pipeline
        return RowMaker(self, processor)

    def open(self, epoch: int, order: int | None, seen: np.ndarray, buffer: Buffer | None) -> Opened:
        self.stream.announce(epoch, order)
        chunks = self._in_a_process(digest(self._pipeline.seed or 0, epoch)) if self._forks else self._chunks()
        return _unseen(chunks, np.sort(seen)), buffer or WHOLE._replace(refusal=_REFUSAL)

    def _chunks(self) -> Generator[RowChunk, None, None]:
        rows = self.stream.one_pass()
        while some := list(itertools.islice(rows, _ROWS)):
            identities, nbytes = [], 0
            for number, row in some:
                images = [] if isinstance(row, BadImage) else [row[name] for name in self.options.columns]
                stamp = stamp_of({"": images}, self.options)[:_STAMP_BYTES]
                identities.append(number << 8 * _STAMP_BYTES | int.from_bytes(stamp))
                nbytes += _ROW_BYTES + sum(map(_bytes_in, images))
            yield RowChunk(np.fromiter((row for _, row in some), object), np.array(identities), nbytes)

    def _in_a_process(self, seed: int) -> Generator[RowChunk, None, None]:
        def start() -> Any:
            seed_generators(seed % 2**63)  # not those that it holds, which ranks may have seeded alike on purpose
            chunks = map(self._for_the_slots, self._chunks())
            return lambda *_: next(chunks, None)

        reader, thread = Processes(1, start, Slots(2, _CHUNK_BYTES)), ThreadPoolExecutor(1, "tvprep-read")
        try:
            ahead = deque(thread.submit(reader, None) for _ in range(_AHEAD))
            while (chunk := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(reader, None))
                yield chunk
        finally:
            thread.shutdown(wait=False, cancel_futures=True)
            reader.stop()
            with contextlib.suppress(RuntimeError):  # The collector can run on that very thread.
                thread.shutdown()
            reader.close()

    def _for_the_slots(self, chunk: RowChunk) -> RowChunk:
        for row in (row for row in chunk.rows if not isinstance(row, BadImage)):
            row |= {name: InSlot(row[name]) for name in self.options.columns if isinstance(row[name], bytes)}
        return chunk


@dataclass(frozen=True)
class RowMaker(BatchMaker):
    source: RowStream

    def _read(self, request: Request, plan: Plan) -> tuple[Batch, Loaded]:
        stream, numbers = self.source.stream, request.rows.numbers
        with timing.stage(timing.READ):
            read = stream.collated(zip(numbers.tolist(), request.rows.rows, strict=True))
        # Each rank has a stream of its own, whose rows have the same numbers.
        apart = np.full(len(numbers), dist.get_rank()) if in_group() else None
        return self._from_rows(read, stream.name, request._replace(rows=numbers, repeats=apart), plan)


def _unseen(chunks: Generator[RowChunk, None, None], seen: np.ndarray) -> Generator[Chunk, None, None]:
    """Rows are known by their numbers, once their stamps have shown that they are the same."""
    with contextlib.closing(chunks):
        for chunk in chunks:
            had, seen = np.split(seen, [seen.searchsorted(chunk.numbers[-1] + 1 << 8 * _STAMP_BYTES)])
            if len(changed := np.setdiff1d(had, chunk.identities)):
                raise ValueError(_CHANGED.format(changed[0] >> 8 * _STAMP_BYTES))
            yield chunk[np.isin(chunk.identities, had, invert=True)] if len(had) else chunk
    if len(seen):
        raise ValueError(_CHANGED.format(seen[0] >> 8 * _STAMP_BYTES))


def _bytes_in(image: Any) -> int:
    if isinstance(image, Image.Image):
        return 4 * image.height * image.width
    return len(image) if isinstance(image, bytes | str) else getattr(image, "nbytes", 0)
