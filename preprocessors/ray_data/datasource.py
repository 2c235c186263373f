"""Any source as a Ray Dataset, which carries that source for whoever can read it a faster way."""

import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import pyarrow as pa
import ray
import torch
from PIL import Image
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from preprocessors.errors import SKIP_HINT, BadRowError, all_rows_skipped
from preprocessors.images import Encoded
from preprocessors.ray_data import internals, mounts, skips
from preprocessors.ray_data.lineage import PACKED_SCHEMA, TARGETS_KEY
from preprocessors.ray_data.resources import in_waves
from preprocessors.ray_data.streams.order import rows_in_place_of
from preprocessors.sources import Rows, Source, Stream
from preprocessors.sources.shared.table_rows import CLASSES_KEY
from preprocessors.storage.format.columns import ROLE_OF
from preprocessors.storage.writing.pictures import encode_png
from tensor_extension import to_arrow

_MODE_KEY = "tvprep.read_as"  # in the context, which a materialised Dataset keeps
ROWS_PER_TASK = 1024  # about a second of work: enough to hide a task's start, little to redo
_ROWS_PER_TABLE = 64
ROUND_ROWS = 256  # Ray's batch size, and a multiple of most others
_log = logging.getLogger("tvprep")


class SourceDatasource(Datasource):
    """Its tasks get the source, and give what a Loader would read of it. A subclass may know a faster way."""

    def __init__(self, source: Source | Stream) -> None:
        super().__init__()
        self.source = source
        self._stored: dict[str, ray.ObjectRef] = {}  # by this node's id, which is another after Ray starts again

    def __getstate__(self) -> dict[str, Any]:
        """A pickled reference would pin its object for ever, and mean nothing to another cluster."""
        return vars(self) | {"_stored": {}}

    def to_dataset(self, **read_options: Any) -> Dataset:
        if "parallelism" not in read_options and read_options.get("override_num_blocks") is None:
            # Ray would make 200 of any size, and a shuffle costs the square of their number.
            read_options["override_num_blocks"] = self.default_blocks()
        dataset = ray.data.read_datasource(self, **read_options)
        internals.watch_executions(dataset, internals.CoreFiller)
        dataset.context.set_config(_MODE_KEY, self.source.mode)
        dataset.context.set_config(PACKED_SCHEMA, self.schema)
        if self.source.options.on_error == "skip":
            skips.start(dataset)
        location = self.source.location
        return mounts.send(dataset, location if isinstance(location, str) else None, self.source.root)

    def default_blocks(self) -> int:
        source = self.source
        if isinstance(source, Stream) or not source.reads_anywhere:
            return len(source.shards())
        return max(1, min(in_waves(len(source) / ROWS_PER_TASK), len(source)))

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """That of the first good rows."""
        return self.source.without_trace(self._first_schema)

    def _first_schema(self) -> pa.Schema:
        cause = "The source has no rows."
        for numbers, rows in self.source.chunks(self.source.shards(), _ROWS_PER_TABLE):
            if len(rows.kept):
                return _to_table(self.source, numbers, rows).schema
            cause = rows.bad[0].cause
            if self.source.options.on_error == "raise":
                raise BadRowError(f"{self.source.name(numbers[0])}: {cause} {SKIP_HINT}")
        raise all_rows_skipped(cause)

    def estimate_inmemory_data_size(self) -> int | None:
        return self.source.nbytes or None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        source = self.source
        by_shard = isinstance(source, Stream) or not source.reads_anywhere
        shards = source.shards() if by_shard else ranges(len(cast(Source, source)), parallelism)
        metadata, stored = BlockMetadata(None, None, None, input_files=None), self.stored(source)
        return [read_task(_read, (stored, shard), metadata, self.schema, per_task_row_limit) for shard in shards]

    def stored(self, value: Any) -> ray.ObjectRef:
        """Once for all tasks and executions, since a dataset may hold its images."""
        if (owner := ray.get_runtime_context().get_node_id()) not in self._stored:
            self._stored = {owner: ray.put(value)}
        return self._stored[owner]


def own_mode(dataset: Dataset) -> str | None:
    """Grey or RGBA images are read with their own channels, through any operation. None unless all sources agree."""
    mode = dataset.context.get_config(_MODE_KEY)
    sources = map(source_of, internals.datasources(dataset))
    return mode if mode != "RGB" and all(source is not None and source.mode == mode for source in sources) else None


def source_of(datasource: Any) -> Source | Stream | None:
    return datasource.source if isinstance(datasource, SourceDatasource) else None


def ranges(count: int, pieces: int, multiple: int = ROUND_ROWS) -> list[range]:
    """Where they are long enough, all but the last have a `multiple` of rows, so that few batches span two blocks."""
    unit = multiple if count >= 2 * multiple * pieces else 1
    edges = np.unique(np.minimum(np.arange(pieces + 1) * -(-count // unit) // pieces * unit, count)).tolist()
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def read_task(
    read: Callable[..., Iterable[pa.Table]],
    arguments: tuple[Any, ...],
    metadata: BlockMetadata,
    schema: pa.Schema | None,
    limit: int | None,
) -> ReadTask:
    """Ray needs the function's name, to warn of a large task."""
    return ReadTask(functools.update_wrapper(functools.partial(read, *arguments), read), metadata, schema, limit)


def metadata_of(source: Source | Stream) -> dict[bytes, str] | None:
    """Its class names and targets, for a schema."""
    metadata = {} if source.classes is None else {CLASSES_KEY: json.dumps(source.classes)}
    if targets := {name: (ROLE_OF[type(each)], asdict(cast(Any, each))) for name, each in source.targets.items()}:
        metadata[TARGETS_KEY] = json.dumps(targets)
    return metadata or None


def report_bad_rows(messages: Sequence[str], good: int, on_error: str, stage: str) -> None:
    for message in messages:
        if on_error == "raise":
            raise BadRowError(f"{message} {SKIP_HINT}")
        _log.warning("Skipped %s", message)
    if on_error == "skip":
        skips.note(stage, good, next(iter(messages), None))


def _read(stored: ray.ObjectRef, shard: Any) -> Iterator[pa.Table]:
    source = ray.get(stored)
    if isinstance(source, Source) and source.reads_anywhere:
        shard = rows_in_place_of(shard, len(source)).tolist()
    for numbers, rows in source.chunks([shard], _ROWS_PER_TABLE):
        messages = [f"{source.name(numbers[row.position])}: {row.cause}" for row in rows.bad]
        report_bad_rows(messages, len(rows.kept), source.options.on_error, source.description)
        if len(rows.kept):
            yield _to_table(source, numbers, rows)


def _to_table(source: Source | Stream, numbers: np.ndarray, rows: Rows) -> pa.Table:
    columns = {name: _images(images) for name, images in rows.images.items()}
    columns |= {name: _values(values) for name, values in rows.columns.items()}
    ids = {"row_id": numbers[rows.kept]} if isinstance(source, Source) else {}
    return pa.table(columns | ids, metadata=metadata_of(source))


def _images(images: Any) -> pa.Array:
    """A PIL image goes as a file, so that user code receives one again."""
    cells = list(map(bytes, images.files)) if isinstance(images, Encoded) else images
    if any(isinstance(cell, np.ndarray | torch.Tensor) for cell in cells):
        return _values(cells)
    if odd := [cell for cell in cells if not isinstance(cell, Image.Image | bytes | None)]:
        raise TypeError(f"An image is of type {type(odd[0]).__name__}. Give a path, bytes, a PIL image or an array.")
    return pa.array([encode_png(cell) if isinstance(cell, Image.Image) else cell for cell in cells], pa.large_binary())


def _values(values: Any) -> pa.Array:
    if isinstance(values, torch.Tensor):
        return pa.array(values.numpy()) if values.ndim == 1 else to_arrow(values)
    if any(isinstance(value, np.ndarray | torch.Tensor | Image.Image) for value in values):
        return to_arrow([None if value is None else np.asarray(value) for value in values], ragged=True)
    return pa.array(values)
