"""Carry half-done rows from CPU tasks to the process that finishes them.

Each view travels in its output column. That column has one Arrow type whatever user code returned, so Ray can
split and merge the blocks freely.
"""

import functools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from ray import cloudpickle

from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.results import Result
from preprocessors.pipeline.tracking.along import Along
from preprocessors.ray_data import batches
from preprocessors.ray_data.batches import Cells
from preprocessors.ray_data.pieces import POOL, in_pieces
from preprocessors.ray_data.views import Applied, Namer, Views


@dataclass
class _Parcel:
    value: Any
    facts: list[int]  # what the second half needs to know of the row
    name: str
    trails: bytes = b""  # its targets and draws

    @property
    def nbytes(self) -> int:
        return self.array_bytes + len(self.trails)

    @property
    def array_bytes(self) -> int:
        return self.value.nbytes if isinstance(self.value, np.ndarray) and not self.value.dtype.hasobject else 0


def send(views: Views, block: pa.Table, batch_size: int | None, decoder: str) -> Iterator[pa.Table]:
    """The first half. It leaves the crops, or for `decoder="gpu"` the files."""

    def run(
        cells: Cells, keys: np.ndarray, name: Namer, plan: Plan, among_colour: bool, labels: Any, extras: Along
    ) -> Result:
        if decoder == "gpu":
            parcels = [_whole(cell, int(keys[row]), among_colour, name(row)) for row, cell in enumerate(cells)]
            return Result(parcels, np.arange(len(keys)), [])
        (crops, table, kept, bad), trails = views.pipeline.prepare_along(
            cells, keys, name, plan, among_colour, extras, resize=True
        )
        # With Ray's pickler, a class from `__main__` arrives as the one that the receiver's transform has rules for.
        pickled = map(cloudpickle.dumps, trails) if trails else [b""] * len(kept)
        return Result(list(map(_Parcel, crops, table.tolist(), map(name, kept.tolist()), pickled)), kept, bad)

    for piece in in_pieces(views, block, batch_size, run):
        yield batches.with_columns(piece.rows, {output: _pack(parcels) for output, parcels in piece.results.items()})


def receive(views: Views, batch: pa.Table, decoder: str) -> Applied:
    """The second half, for any rows that `send` gave."""
    results: dict[str, tuple[Result, Namer]] = {}
    extras = views.extras_of(batch) if decoder == "gpu" else []
    for number, output in enumerate(views.outputs):
        values, facts, names, trails = zip(*_unpack(batch[output]), strict=True)
        if extras:
            finish = functools.partial(_run_whole, extras=extras[number])
        else:
            finish = functools.partial(Pipeline.finish, trails=list(map(pickle.loads, trails)) if trails[0] else None)
        if views.executions:
            views.seed_user_code(facts[0][0])
        result = finish(views.pipeline, values, np.array(facts), names.__getitem__, labels=views.labels_of(batch))
        results[output] = result, names.__getitem__
    return views.align(batch, results)


def _whole(cell: Any, key: int, among_colour: bool, name: str) -> _Parcel:
    is_file = isinstance(cell, bytes | memoryview)
    return _Parcel(np.frombuffer(cell, np.uint8) if is_file else cell, [key, is_file, among_colour], name)


def _run_whole(pipeline: Pipeline, values: Any, facts: np.ndarray, name: Namer, labels: Any, extras: Along) -> Result:
    keys, are_files, among_colour = facts.T.copy()
    cells = [value.data if is_file else value for value, is_file in zip(values, are_files, strict=True)]
    return pipeline.run(cells, keys, name, among_colour=bool(among_colour.any()), labels=labels, extras=extras)


def _pack(parcels: list[_Parcel]) -> pa.Array:
    """Arrays lie in one buffer, to be read in place. Anything else is pickled with the row's note."""
    offsets = np.cumsum([0, *(parcel.array_bytes for parcel in parcels)])
    data, notes = POOL.take(int(offsets[-1])), []
    for parcel, offset in zip(parcels, offsets.tolist(), strict=False):
        value = parcel.value
        if parcel.array_bytes:
            np.ndarray(value.shape, value.dtype, data, offset)[...] = value
            value = value.shape, value.dtype.str
        notes.append(pickle.dumps((value, parcel.facts, parcel.name, parcel.trails)))
    arrays = pa.Array.from_buffers(pa.large_binary(), len(notes), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    return pa.StructArray.from_arrays([arrays, pa.array(notes, pa.large_binary())], ["data", "note"])


def _unpack(column: pa.ChunkedArray) -> Iterator[tuple[Any, list[int], str, bytes]]:
    arrays, notes = column.flatten()
    for data, note in zip(batches.cells_of(arrays), notes.to_pylist(), strict=True):
        value, facts, name, trails = pickle.loads(note)
        if len(data):
            shape, dtype = value
            value = np.frombuffer(data, dtype).reshape(shape)
        yield value, facts, name, trails
