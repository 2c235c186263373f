"""Take a block through a pipeline a few rows at a time: short paths can become gigabytes of floats."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from preprocessors.errors import BadImage
from preprocessors.files import beside, is_uri, read_file
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.rows.collation import Nested
from preprocessors.processing import Batch, BatchProcessor, PreparedRow, Results
from preprocessors.ray_data import batches, skips
from preprocessors.ray_data.batches import Cells
from preprocessors.ray_data.feeding import Feeder, Transformed
from tensor_extension import is_ragged_type

CHUNK_BYTES = 16 << 20  # of output at a time; Ray gathers chunks into blocks
_FILE_BYTES = 4 << 20  # of files at a time, since they can decode to far more than the rows before did
_FIRST_ROWS, _GROWTH, _MOST_ROWS = 4, 8, 2048
_DOWNLOADS = 16  # at a time, to hide a remote store's latency
POOL = BufferPool(keep=10)  # a block of chunks, kept from task to task to save the page faults


def in_chunks(
    feeder: Feeder, block: pa.Table, batch_size: int | None, process: Callable[[Batch], Results] | None = None
) -> Iterator[Transformed]:
    """Chunks of `batch_size` rows, less any that are skipped, or else of about `CHUNK_BYTES`. None is empty."""
    processor = feeder.processor
    feeder.check_columns(block.column_names, processor.pipeline.plan())
    processor.pipeline.use_pool(POOL)
    among_colour = [name for name in processor.columns.inputs if has_colour_rows(block[name])]
    start, size = 0, batch_size or _FIRST_ROWS
    while start < len(block):
        images = _read(block.slice(start, size), processor, exactly=batch_size is not None)
        rows = block.slice(start, len(images[processor.columns.inputs[0]]))
        batch = feeder.read(rows, images, among_colour)
        chunk = feeder.written(rows, process(batch) if process else processor.begin(batch)())
        start += len(rows)
        if len(chunk.rows):
            fitting = CHUNK_BYTES * len(chunk.rows) // max(sum(map(_nbytes, chunk.results.values())), 1)
            size = batch_size or min(max(fitting, 1), _GROWTH * len(rows), _MOST_ROWS)
            yield chunk
        del chunk, batch, images


def _nbytes(value: Any) -> int:
    value = value.crop if isinstance(value, PreparedRow) else value.leaves if isinstance(value, Nested) else value
    value = memoryview(value) if isinstance(value, bytes) else value
    return sum(map(_nbytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def has_colour_rows(column: pa.ChunkedArray) -> bool:
    rows = batches.cells_of(column) if is_ragged_type(column.type) else []
    return any(row is not None and row.ndim == 3 and min(row.shape[0], row.shape[2]) in (3, 4) for row in rows)


def _read(rows: pa.Table, processor: BatchProcessor, exactly: bool) -> dict[str, Cells]:
    """The cells of the first rows, with each path replaced by its file, once for all views of it."""
    cells = {name: batches.cells_of(rows[name]) for name in dict.fromkeys(processor.columns.inputs)}
    lists = [column for column in cells.values() if isinstance(column, list)]
    for column in lists if (root := processor.pipeline.options.filesystem) else ():
        column[:] = [beside(root, cell) if isinstance(cell, str) else cell for cell in column]
    remote = any(isinstance(cell, str) and is_uri(cell) for column in lists for cell in column)
    step, size = _DOWNLOADS if remote else 1, 0
    with ThreadPoolExecutor(_DOWNLOADS) as threads:  # it starts none until it is used
        for start in range(0, len(rows) if lists else 0, step):
            some = slice(start, start + step)
            for column in lists:
                column[some] = threads.map(_opened, column[some]) if remote else map(_opened, column[some])
                size += sum(map(_file_size, column[some]))
            if size >= _FILE_BYTES and not exactly:
                return {name: column[: some.stop] for name, column in cells.items()}
    return cells


def _opened(cell: Any) -> Any:
    try:
        return read_file(cell) if isinstance(cell, str) else cell
    except BadImage:  # the pipeline meets it again, and names the row
        skips.check_node_sees(cell)
        return cell


def _file_size(cell: Any) -> int:
    if isinstance(cell, np.ndarray):
        return cell.nbytes // 4  # as if it were compressed
    return len(cell) if isinstance(cell, bytes | memoryview) else 0
