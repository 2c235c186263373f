"""Make a Loader's batch from rows of Ray's."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from preprocessors import files, timing
from preprocessors.errors import BadImage
from preprocessors.loader.batches import BatchMaker, Loaded, Request
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.processing import Batch
from preprocessors.ray_data import batches, fetching
from preprocessors.ray_data.feeding import Feeder
from preprocessors.ray_data.streams.chunks import TableChunk, objects
from preprocessors.ray_data.tensors import from_arrow
from preprocessors.sources.shared.seek_indexes import IndexedFile, to_encoded


class _Fetched(NamedTuple):
    path: str
    file: bytes | files.Unread


def with_remote_files(chunks: Iterator[TableChunk], root: str | None) -> Iterator[TableChunk]:
    """They are fetched across batches, so that small batches wait no longer than large ones."""
    paired = ((chunk, _uris_in(chunk, root)) for chunk in chunks)
    for is_remote, run in itertools.groupby(paired, lambda pair: bool(pair[1])):
        if not is_remote:
            yield from (chunk for chunk, _ in run)
            continue
        now, ahead = itertools.tee(run)
        with contextlib.closing(fetching.downloaded((uri for _, own in ahead for *_, uri in own), root)) as downloads:
            for chunk, own in now:
                images, nbytes = {name: objects(cells) for name, cells in chunk.images.items()}, chunk.nbytes
                for name, row, uri in own:
                    images[name][row] = fetched = _Fetched(uri, next(downloads))
                    nbytes += len(fetched.file)
                yield replace(chunk, images=images, nbytes=nbytes)


def _uris_in(chunk: TableChunk, root: str | None) -> list[tuple[str, int, str]]:
    return [
        (name, row, cell)
        for name, cells in chunk.images.items()
        for row, cell in enumerate(fetching.located(cells.tolist(), root))
        if isinstance(cell, str) and files.is_uri(cell)
    ]


@dataclass(frozen=True)
class TableMaker(BatchMaker):
    """Its source is a `TableStream`."""

    draws_by_id: bool = True  # or else by each row's place in the stream
    _pid: int = field(default_factory=os.getpid)

    def can_join(self, plan: Plan) -> bool:
        return self._rows_stand_alone(plan)

    def _joined_rows(self, rows: Sequence[TableChunk]) -> TableChunk | None:
        """Whether lists, arrays or numbers with gaps become a tensor depends on the other rows of their batch."""
        first, columns = rows[0], self.processor.columns
        if any(each.table.schema != first.table.schema or each.among_colour != first.among_colour for each in rows):
            return None
        whole, used = first.joined(rows[1:]), {*columns.inputs, *columns.outputs}.difference(self.source.kept)
        others = [whole.table[name] for name in whole.table.column_names if name not in used]
        are_plain = (
            batches.is_text(own.type) or (pa.types.is_primitive(own.type) and not own.null_count) for own in others
        )
        return whole if all(are_plain) else None

    def _read(self, request: Request, plan: Plan) -> tuple[Batch, Loaded]:
        chunk, processor, facts = request.rows, self.processor, self.source.facts
        inputs = processor.columns.inputs
        pictures = [name for name in facts.pictures if name in inputs]
        feeder = Feeder(processor, "", facts.types, pictures=pictures, packs=facts.packs)
        with timing.stage(timing.READ):
            images = {name: self._opened(cells.tolist()) for name, cells in chunk.images.items()}
            batch = feeder.read(chunk.table, images, chunk.among_colour, plan)
            roles = batch.roles
            outputs = plan.views or processor.columns.outputs
            used = {*inputs, *outputs, *roles.stale, *(roles.schema.columns if roles.schema else ())}
            others = [name for name in chunk.table.column_names if name not in used or name in self.source.kept]
            columns = {name: from_arrow(chunk.table[name]) for name in others}
        ids = batch.ids if self.draws_by_id else chunk.numbers
        return batch._replace(ids=ids, epoch=request.epoch, user_seed=request.user_seed), Loaded(columns, [], False)

    def _opened(self, cells: list[Any]) -> Any:
        """With each path replaced by its file, and if all are paths, with their seek indexes."""
        if not any(isinstance(cell, str | _Fetched) for cell in cells):
            return cells
        cells = list(map(self._open, cells))
        if all(isinstance(cell, IndexedFile) for cell in cells) and not self.source.facts.packs.known:
            return to_encoded(cells)
        return [cell.data if isinstance(cell, IndexedFile) else cell for cell in cells]

    def _open(self, cell: Any) -> Any:
        if isinstance(cell, str):  # A forked process cannot call Ray.
            cell = _Fetched(cell, fetching.opened(cell, asks_driver=os.getpid() == self._pid))
        if not isinstance(cell, _Fetched):
            return cell
        try:
            return self.source.seek_indexes.open(*cell)
        except BadImage:  # the pipeline meets it again, and names the row
            return cell.file
