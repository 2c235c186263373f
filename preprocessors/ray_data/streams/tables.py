"""The stream of a Dataset or a DataIterator."""

import contextlib
import functools
from collections.abc import Collection, Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import DataIterator, Dataset
from ray.data.dataset import MaterializedDataset

from preprocessors.loader.streams.base import Buffer, Chunk, ChunkStream, Opened
from preprocessors.loader.streams.seen import Survey, Withheld
from preprocessors.processing import ROW_ID, BatchProcessor
from preprocessors.ray_data import batches, internals
from preprocessors.ray_data.streams import passes
from preprocessors.ray_data.streams.chunks import TableChunk
from preprocessors.ray_data.streams.facts import Facts
from preprocessors.ray_data.streams.identities import IDENTITY, identities_of
from preprocessors.ray_data.streams.making import TableMaker, with_remote_files
from preprocessors.ray_data.streams.order import Pass
from preprocessors.sources import SourceOptions
from preprocessors.sources.opening import refuse_unused
from preprocessors.targets import undeclared

_RANK_BITS = 40  # below which a rank numbers its rows
_CHANGED = (
    "Of the rows that this epoch had before it was resumed, {:,} did not come again with the same values, as after a "
    "`map` that draws random numbers or makes new paths. They cannot be told from the rest, and would be used twice. "
    "For a state that can be resumed, give each row its own integer in a column 'row_id', or in TorchTrainer name the "
    "column that tells rows apart as the preprocessor's id_column=. To go on now, set_epoch() to the next epoch."
)
_OTHER_SHARE = (
    "Of the rows that this rank had in this epoch before it was resumed, {:,} are not in its share now, or have other "
    "values. Have dataset_config give the same shares in each run, or make them with streaming_split(equal=True). "
    "To go on now, set_epoch() to the next epoch."
)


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
        self.classes, self.has_equal_shares = facts.classes, facts.has_equal_shares
        self.fingerprint = f"{facts.fingerprint} with rows known by {self._ids or 'their values'}"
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

    @property
    def is_fixed_share(self) -> bool:
        return self.shares > 1 and not self.is_dealt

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

    def read_ahead(self, batches: Iterator[Any], root: str | None) -> Iterator[Chunk]:
        return with_remote_files(batches, root)

    def open(self, epoch: int, order: int | None, seen: np.ndarray, buffer: Buffer | None) -> Opened:
        this = Pass(epoch, order)
        if not len(seen):
            return self._open(this, None, buffer)
        if self._ids and not self.is_fixed_share:
            return self._without(Withheld(seen), this, buffer)[0]
        by_id = self._survey(seen, this, buffer)
        (chunks, buffer), withheld = self._without(Withheld(seen, by_id), this, buffer)

        def checked() -> Generator[Chunk, None, None]:
            yield from chunks
            if not by_id and (unmet := withheld.unmet):  # They change so seldom that the survey met none.
                raise self._not_met(unmet)

        return checked(), buffer

    def _survey(self, seen: np.ndarray, this: Pass, buffer: Buffer | None) -> bool:
        """Run the Dataset until all of `seen` has come again, before any row is used. Returns whether to go by ids."""
        (chunks, _), survey = self._without(Survey(seen), this, buffer)
        with contextlib.closing(chunks):
            if any(not survey.unmet for _ in chunks) or not survey.unmet:
                return False
        unmet = None if self._ids else survey.unmet_ids
        if unmet is None or (unmet and self.is_fixed_share):
            raise self._not_met(survey.unmet)
        return True

    def _not_met(self, count: int) -> ValueError:
        return ValueError((_OTHER_SHARE if self.is_fixed_share else _CHANGED).format(count))

    def _without(self, withheld: Withheld, this: Pass, buffer: Buffer | None) -> tuple[Opened, Any]:
        """A pass without those rows, and whatever counts the ones that it has not met."""
        return self._open(this, withheld, buffer), withheld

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

    def _chunk(self, block: pa.Table, first: int) -> TableChunk:
        identities, block = self._identities(block), batches.without(block, IDENTITY)
        self.columns = block.column_names
        if ROW_ID not in self.columns:
            block = block.append_column(ROW_ID, pa.array(np.arange(first, first + len(block))))
        return TableChunk.of(block, self.options.columns, self.kept, first, identities)

    def _identities(self, block: pa.Table) -> np.ndarray:
        return identities_of(block, self._ids)
