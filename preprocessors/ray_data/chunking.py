"""Take a block through a pipeline a few rows at a time: short paths can become gigabytes of floats."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import pyarrow as pa
from ray.data import DataContext

from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.collation import Nested, take
from preprocessors.processing import Batch, PreparedRow, Results
from preprocessors.ray_data import batches, internals
from preprocessors.ray_data.blocks import BlockWriter
from preprocessors.ray_data.datasource import ranges
from preprocessors.ray_data.feeding import Emit, Feeder, Transformed
from preprocessors.ray_data.fetching import Fetcher
from tensor_extension import is_ragged_type

CHUNK_BYTES = 16 << 20  # of output at a time
_JOINED = 3  # chunks to make as one where their size is sure, since each costs a millisecond of Python
_FIRST_ROWS, _GROWTH, _MOST_ROWS = 4, 8, 2048
_MOST_ENCODED = 64  # rows, since the size of a file says little about the pixels that it was made from
POOL = BufferPool(keep=10)  # a block of chunks, kept from task to task to save the page faults


def in_blocks(feeder: Feeder, block: pa.Table, batch_size: int | None, emit: Emit) -> Iterator[pa.Table]:
    """The rows with their results, in blocks of the size that Ray aims for."""
    processor, plan = feeder.processor, feeder.processor.pipeline.plan()
    outputs = [*processor.image_outputs, *processor.annotation_outputs(block.column_names)]
    in_place = _is_plain(feeder, plan)
    writer = BlockWriter(POOL, outputs, len(block), internals.least_block_bytes(DataContext.get_current()), in_place)
    size = CHUNK_BYTES * (_JOINED if in_place and plan.sets_size else 1)
    for chunk in in_chunks(feeder, block, batch_size, writer=writer, chunk_bytes=size):
        yield from writer.add(emit(chunk, processor.pipeline.result_device))
        del chunk
    yield from writer.flush()


def in_groups(feeder: Feeder, block: pa.Table, batch_size: int | None) -> Iterator[list[Transformed]]:
    """The chunks of `in_chunks`, as many at a time as were made together."""
    plan = feeder.processor.pipeline.plan()
    adds_columns = feeder.error_column or feeder.processor.annotations.params_column
    if batch_size or adds_columns or not (_is_plain(feeder, plan) and plan.sets_size):
        yield from ([chunk] for chunk in in_chunks(feeder, block, batch_size))
        return
    for whole in in_chunks(feeder, block, None, chunk_bytes=_JOINED * CHUNK_BYTES):
        count = -(-_nbytes(list(whole.results.values())) // CHUNK_BYTES)
        yield [_part(whole, rows) for rows in ranges(len(whole.rows), count, 1)]


def in_chunks(
    feeder: Feeder,
    block: pa.Table,
    batch_size: int | None,
    process: Callable[[Batch], Results] | None = None,
    writer: BlockWriter | None = None,
    chunk_bytes: int = CHUNK_BYTES,
) -> Iterator[Transformed]:
    """Chunks of `batch_size` rows, less any that are skipped, or else of about `chunk_bytes`. None is empty."""
    processor, pipeline = feeder.processor, feeder.processor.pipeline
    feeder.check_columns(block.column_names, plan := pipeline.plan())
    fixed = None if pipeline.runs_user_code(plan) else plan  # Nothing else in a task can edit the transform.
    among_colour = [name for name in processor.columns.inputs if has_colour_rows(block[name])]
    start, size, most = 0, _FIRST_ROWS, _MOST_ENCODED if plan.encodes else _MOST_ROWS
    with contextlib.closing(Fetcher(block, processor.columns.inputs, pipeline.options.filesystem)) as fetcher:
        while start < len(block):
            if batch_size:
                images = fetcher.read(start, batch_size)
            else:  # Files can decode to far more than the rows before did.
                images = fetcher.read(start, min(size, writer.room if writer else size), chunk_bytes // 4)
            rows = block.slice(start, len(images[processor.columns.inputs[0]]))
            batch = feeder.read(rows, images, among_colour, fixed)
            pipeline.use_pool(writer or POOL)  # each time, since the calls of an actor take turns
            chunk = feeder.written(rows, process(batch) if process else processor.begin(batch)())
            start += len(rows)
            if len(chunk.rows):
                fitting = chunk_bytes * len(chunk.rows) // max(sum(map(_nbytes, chunk.results.values())), 1)
                size = min(max(fitting, 1), _GROWTH * len(rows), most)
                yield chunk
            del chunk, batch, images


def _is_plain(feeder: Feeder, plan: Plan) -> bool:
    """Whether kernels alone make one image of each row, which is then the same in any chunk."""
    processor = feeder.processor
    has_more = plan.mixes or processor.annotations.targets or len(processor.image_outputs) > 1
    return not (has_more or processor.pipeline.runs_user_code(plan))


def _part(whole: Transformed, rows: range) -> Transformed:
    results = {name: take(images, slice(rows.start, rows.stop)) for name, images in whole.results.items()}
    return Transformed(cast(pa.Table, whole.rows)[rows.start : rows.stop], results, lambda row: whole.name(rows[row]))


def _nbytes(value: Any) -> int:
    value = value.crop if isinstance(value, PreparedRow) else value.leaves if isinstance(value, Nested) else value
    value = memoryview(value) if isinstance(value, bytes) else value
    return sum(map(_nbytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def has_colour_rows(column: pa.ChunkedArray) -> bool:
    rows = batches.cells_of(column) if is_ragged_type(column.type) else []
    return any(row is not None and row.ndim == 3 and min(row.shape[0], row.shape[2]) in (3, 4) for row in rows)
