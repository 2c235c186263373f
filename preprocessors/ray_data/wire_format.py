"""Carry half-done rows from CPU tasks to the process that finishes them.

Each result travels in its output column. That column has one Arrow type whatever user code returned, so Ray can
split and merge the blocks freely.
"""

import pickle
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from ray import cloudpickle

from preprocessors.processing import PreparedRow
from preprocessors.ray_data import batches
from preprocessors.ray_data.chunking import POOL, in_chunks
from preprocessors.ray_data.error_column import Causes
from preprocessors.ray_data.feeding import Feeder, Transformed


def send(feeder: Feeder, block: pa.Table, batch_size: int | None, keeps_files: bool) -> Iterator[pa.Table]:
    """The first half. It leaves the crops, or else the files, for a GPU to decode."""
    for chunk in in_chunks(feeder, block, batch_size, lambda batch: feeder.processor.first_half(batch, keeps_files)):
        packed = {output: _pack(chunk.results[output]) for output in feeder.processor.columns.outputs}
        yield chunk._replace(results=packed).merged()


def receive(feeder: Feeder, table: pa.Table) -> Callable[[], Transformed]:
    """The second half, for any rows that `send` gave, up to the first step on whole batches. Returns the rest."""
    processor, columns = feeder.processor, feeder.processor.columns
    good = Causes.of(table, feeder.error_column).good if feeder.error_column else None
    sent = table if good is None else table.take(good)
    labels = batches.labels_of(sent[columns.label_column]) if processor.pipeline.plan().mixes else None
    rest = processor.second_half({output: list(_unpack(sent[output])) for output in columns.outputs}, labels)
    return lambda: feeder.written(table, rest(), good)


def _pack(rows: list[PreparedRow]) -> pa.Array:
    """Arrays lie in one buffer, to be read in place. Anything else is pickled with the row's note."""
    sizes = [
        row.crop.nbytes if isinstance(row.crop, np.ndarray) and not row.crop.dtype.hasobject else 0 for row in rows
    ]
    offsets = np.cumsum([0, *sizes])
    data, notes = POOL.take(int(offsets[-1])), []
    for (crop, *rest), size, offset in zip(rows, sizes, offsets.tolist(), strict=False):
        if size:
            np.ndarray(crop.shape, crop.dtype, data, offset)[...] = crop
            crop = crop.shape, crop.dtype.str
        # With Ray's pickler, a class from `__main__` arrives as the one that the receiver's transform has rules for.
        notes.append(cloudpickle.dumps((crop, *rest)))
    arrays = pa.Array.from_buffers(pa.large_binary(), len(notes), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    return pa.StructArray.from_arrays([arrays, pa.array(notes, pa.large_binary())], ["data", "note"])


def _unpack(column: pa.ChunkedArray) -> Iterator[PreparedRow]:
    arrays, notes = column.flatten()
    for data, note in zip(batches.cells_of(arrays), notes.to_pylist(), strict=True):
        crop, *rest = pickle.loads(note)
        if len(data):
            shape, dtype = crop
            crop = np.frombuffer(data, dtype).reshape(shape)
        yield PreparedRow(crop, *rest)
