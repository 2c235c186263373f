"""Rows of Ray's blocks, which can be shuffled and cut without copying their images."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor

from preprocessors.loader.streams.base import Chunk
from preprocessors.ray_data import batches
from preprocessors.ray_data.chunking import has_colour_rows


@dataclass(frozen=True, eq=False)
class TableChunk(Chunk):
    table: pa.Table  # with nulls in place of the images, unless they are paths, or batches are to have them
    images: dict[str, np.ndarray]  # of objects: each column's cells, as views of the blocks
    among_colour: frozenset[str]
    numbers: np.ndarray  # each row's place in the stream
    identities: np.ndarray
    nbytes: int

    @classmethod
    def of(
        cls, block: pa.Table, images: Collection[str], kept: Collection[str], first: int, identities: np.ndarray
    ) -> "TableChunk":
        batches.require(list(images), block.column_names)
        if others := [name for name in images if not batches.holds_images(block[name].type)]:
            kind = block[others[0]].type
            raise TypeError(f"The column {others[0]!r} holds {kind}. Pass one of tensors, encoded bytes or paths.")
        cells = {name: objects(batches.cells_of(block[name])) for name in images}
        large = [name for name in images if name not in kept and batches.holds_arrays(block[name].type)]
        table = batches.with_columns(block, {name: pa.nulls(len(block)) for name in large}).replace_schema_metadata()
        among_colour = frozenset(name for name in images if has_colour_rows(block[name]))
        return cls(table, cells, among_colour, np.arange(first, first + len(block)), identities, block.nbytes)

    def __getitem__(self, places: slice | np.ndarray) -> "TableChunk":
        table = self.table[places] if isinstance(places, slice) else self.table.take(places)
        images = {name: cells[places] for name, cells in self.images.items()}
        nbytes = self.nbytes * len(table) // max(1, len(self))
        return TableChunk(table, images, self.among_colour, self.numbers[places], self.identities[places], nbytes)

    def joined(self, others: Sequence["TableChunk"]) -> "TableChunk":
        chunks = [self, *others]
        return TableChunk(
            _concatenated([chunk.table for chunk in chunks]),
            {name: np.concatenate([chunk.images[name] for chunk in chunks]) for name in self.images},
            frozenset().union(*(chunk.among_colour for chunk in chunks)),
            np.concatenate([chunk.numbers for chunk in chunks]),
            np.concatenate([chunk.identities for chunk in chunks]),
            sum(chunk.nbytes for chunk in chunks),
        )

    def copied(self) -> "TableChunk":
        images = {name: objects(list(map(_copied, cells))) for name, cells in self.images.items()}
        table = self.table.take(np.arange(len(self)))
        return replace(self, table=table, images=images, identities=self.identities.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        """A memoryview does not pickle, and a slice would take its whole table along."""
        own = self.copied()
        return TableChunk, tuple(getattr(own, field.name) for field in fields(own))


def objects(cells: Any) -> np.ndarray:
    return np.fromiter(cells, object, len(cells))


def _copied(cell: Any) -> Any:
    return bytes(cell) if isinstance(cell, memoryview) else cell.copy() if isinstance(cell, np.ndarray) else cell


def _concatenated(tables: list[pa.Table]) -> pa.Table:
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    builder = BlockAccessor.for_block(tables[0]).builder()  # which merges types as Ray's own batches do
    for table in tables:
        builder.add_block(table)
    return builder.build()
