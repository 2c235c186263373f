"""Tell an execution which epoch it is, and have its readers shuffle, so that nothing has to hold the whole Dataset.

Our readers, `read_images` and `read_binary_files` permute every row, and need only a small buffer after them. Parquet,
tar shards and anything after a sort permute only files and blocks, and a step that chooses rows by position, such as
`limit`, allows none. Data in class order would then mix poorly, so the buffer must hold all of a rank's rows, unless
`shuffle_buffer` accepts less.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray

from preprocessors.loader.permutation import permuted
from preprocessors.ray_data import internals


class Pass(NamedTuple):
    """What the consumer announces before it iterates."""

    epoch: int = 0
    order: int | None = None  # the key of a permutation
    ledger: str | None = None  # names whoever knows the rows that this epoch has had, where tasks leave those out


def current_pass() -> Pass:
    """In a task. One that is fused into a shuffle has no need to permute."""
    return internals.announcement() or (internals.latest_announcement() or Pass())._replace(order=None)


def rows_in_place_of(rows: Any, count: int, run: int = 1) -> np.ndarray:
    """What a read task of these rows, among `count`, is to read in this pass.

    Runs of `run` rows stay together. Each task keeps its number of rows, which Ray has been told.
    """
    rows = np.asarray(rows, np.int64)
    if (order := current_pass().order) is None:
        return rows
    runs, within = np.divmod(rows, run)
    whole = runs < count // run
    runs[whole] = permuted(runs[whole], count // run, order)
    return runs * run + within


def take_rows(stored: ray.ObjectRef, rows: range) -> list[pa.Table]:
    """A read task of a table in the object store. It is here, so that its worker need not load torch."""
    table: pa.Table = ray.get(stored)
    return [table.take(rows_in_place_of(rows, len(table)))]
