"""The stream of a Dataset or a DataIterator."""

import contextlib
import functools
from collections.abc import Collection, Generator
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import DataIterator, Dataset
from ray.data.dataset import MaterializedDataset

from preprocessors.loader.streams.base import Buffer, Chunk, ChunkStream, Opened
from preprocessors.loader.streams.seen import Withheld, warn_of_unmet
from preprocessors.processing import ROW_ID, BatchProcessor
from preprocessors.ray_data import batches, internals
from preprocessors.ray_data.streams import passes
from preprocessors.ray_data.streams.chunks import TableChunk
from preprocessors.ray_data.streams.facts import Facts
from preprocessors.ray_data.streams.identities import IDENTITY, identities_of
from preprocessors.ray_data.streams.making import TableMaker
from preprocessors.ray_data.streams.order import Pass
from preprocessors.sources import SourceOptions
from preprocessors.sources.opening import refuse_unused
from preprocessors.targets import undeclared

_RANK_BITS = 40  # below which a rank numbers its rows


class TableStream(ChunkStream):
    """`kept` are the image columns that batches are to have as they came."""

    def __init__(
        self,
        rows: Dataset | DataIterator,
        options: SourceOptions,
        facts: Facts,
        id_column: str | None = None,
        kept: Collection[str] = (),
    ) -> None:
        super().__init__(options)
        self.facts, self.kept, self._ids = facts, kept, facts.trusted_ids(id_column)
        self.classes, self.fingerprint, self.has_equal_shares = facts.classes, facts.fingerprint, facts.has_equal_shares
        self.columns: list[str] = []  # of the latest block, as it came
        self._dataset = None  # one that nobody else runs, unless it is shared among ranks
        if isinstance(rows, Dataset) or not (share := internals.share_of(rows)):
            self._dataset = internals.private_copy(rows)
            self._rows = self._dataset.iterator()
        else:
            self._rows, (self.rank, self.shares) = rows, share

    @classmethod
    def of(cls, rows: Dataset | DataIterator, options: SourceOptions) -> "TableStream":
        """For a Loader."""
        refuse_unused(options)
        for name in ("classes", "cache_dir"):
            if getattr(options, name) is not None:
                raise ValueError(f"{name}= is for a source that the Loader reads itself, and Ray reads this one.")
        if isinstance(rows, DataIterator):
            rows.get_context()  # which brings what it takes to reach the driver's files
        facts = internals.where_it_runs(rows, Facts.of)
        if facts.types:
            batches.require(list(options.columns), list(facts.types))
        return cls(rows, options, facts)

    @property
    def is_dealt(self) -> bool:
        """Whether Ray deals one execution's blocks out to several iterators."""
        return self._dataset is None

    def fitted(self, processor: BatchProcessor) -> BatchProcessor:
        facts, given = self.facts, self.options.targets
        if facts.lost_targets and given is None and processor.pipeline.plan().moves:
            raise facts.lost_targets
        return processor.for_data(undeclared.moving(given), facts.targets, facts.mode, facts.targets_upright)

    def maker(self, processor: BatchProcessor) -> TableMaker:
        # Ids that may repeat would repeat their draws, which only a seed of the user's asks for.
        return TableMaker(self, processor, draws_by_id=bool(self._ids) or processor.pipeline.seed is not None)

    def stats(self) -> str:
        return self._rows.stats()

    def open(self, epoch: int, order: int | None, seen: np.ndarray, buffer: Buffer | None) -> Opened:
        return self._open(Pass(epoch, order), Withheld(seen) if len(seen) else None, buffer)

    def _open(self, this: Pass, withheld: Withheld | None, chosen: Buffer | None) -> Opened:
        rows, dataset = self._rows, self._dataset
        if dataset is not None:
            # Some releases would give the parts of a union one after the other.
            in_order = this.order is None or not internals.ordering(dataset).unites
            dataset.context.execution_options.preserve_order = in_order
        if this.order is not None and isinstance(dataset, MaterializedDataset):  # which is not executed
            dataset = internals.private_copy(dataset)  # whose count of executions starts anew
            if not chosen and passes.needs_full_shuffle(dataset):
                rows = passes.fully_shuffled(dataset, this.order).iterator()
            else:
                rows = dataset.randomize_block_order(seed=this.order % 2**32).iterator()
        buffer = internals.where_it_runs(rows, functools.partial(passes.announce, this=this))
        return self._chunks(rows, withheld), chosen or buffer

    def _chunks(self, rows: Any, withheld: Withheld | None) -> Generator[Chunk, None, None]:
        blocks = iter(rows.iter_batches(batch_size=None, batch_format="pyarrow"))
        first = self.rank << _RANK_BITS
        with contextlib.closing(blocks):
            for block in filter(len, blocks):
                chunk = self._chunk(block, first)
                first += len(block)
                yield chunk if withheld is None else chunk[withheld.unseen(chunk.identities)]
        if withheld and self.shares == 1:
            warn_of_unmet(withheld.unmet)

    def _chunk(self, block: pa.Table, first: int) -> TableChunk:
        identities, block = self._identities(block), batches.without(block, IDENTITY)
        self.columns = block.column_names
        if ROW_ID not in self.columns:
            block = block.append_column(ROW_ID, pa.array(np.arange(first, first + len(block))))
        return TableChunk.of(block, self.options.columns, self.kept, first, identities)

    def _identities(self, block: pa.Table) -> np.ndarray:
        return identities_of(block, self._ids)
