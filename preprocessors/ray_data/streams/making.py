"""Make a Loader's batch from rows of Ray's."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from preprocessors import files, timing
from preprocessors.errors import BadImage
from preprocessors.loader.batches import BatchMaker, Loaded, Request
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.processing import Batch
from preprocessors.ray_data import skips
from preprocessors.ray_data.feeding import Feeder
from preprocessors.ray_data.tensors import from_arrow
from preprocessors.sources.shared.seek_indexes import IndexedFile, to_encoded

_REQUESTS = 16  # at once, to an object store


@dataclass(frozen=True)
class TableMaker(BatchMaker):
    """Its source is a `TableStream`."""

    draws_by_id: bool = True  # or else by each row's place in the stream
    _pid: int = field(default_factory=os.getpid)

    def _read(self, request: Request, plan: Plan) -> tuple[Batch, Loaded]:
        chunk, processor, facts = request.rows, self.processor, self.source.facts
        inputs = processor.columns.inputs
        pictures = [name for name in facts.pictures if name in inputs]
        feeder = Feeder(processor, "", facts.types, pictures=pictures, packs=facts.packs)
        with timing.stage(timing.READ):
            images = {name: self._opened(cells.tolist()) for name, cells in chunk.images.items()}
            batch = feeder.read(chunk.table, images, chunk.among_colour, plan)
            roles = batch.roles
            used = {*inputs, *processor.image_outputs, *roles.stale, *(roles.schema.columns if roles.schema else ())}
            others = [name for name in chunk.table.column_names if name not in used or name in self.source.kept]
            columns = {name: from_arrow(chunk.table[name]) for name in others}
        ids = batch.ids if self.draws_by_id else chunk.numbers
        return batch._replace(ids=ids, epoch=request.epoch, user_seed=request.user_seed), Loaded(columns, [], False)

    def _opened(self, cells: list[Any]) -> Any:
        """With each path replaced by its file, and if all are paths, with their seek indexes."""
        if not (paths := [cell for cell in cells if isinstance(cell, str)]):
            return cells
        if self.pipeline.options.filesystem or any(map(files.is_uri, paths)):
            with ThreadPoolExecutor(_REQUESTS) as threads:
                cells = list(threads.map(self._open, cells))
        else:
            cells = list(map(self._open, cells))
        if all(isinstance(cell, IndexedFile) for cell in cells) and not self.source.facts.packs.known:
            return to_encoded(cells)
        return [cell.data if isinstance(cell, IndexedFile) else cell for cell in cells]

    def _open(self, cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        path = files.beside(root, cell) if (root := self.pipeline.options.filesystem) else cell
        try:
            return self.source.seek_indexes.open(path, path)
        except BadImage:  # the pipeline meets it again, and names the row
            if os.getpid() == self._pid:  # A forked process cannot call Ray.
                skips.check_node_sees(path)
            return path
