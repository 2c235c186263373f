"""Read the columns that hold an entry for each box or point, without Arrow's cost for each cell."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from preprocessors.storage.format.columns import Column


def split_entries(column: Column, memories: Sequence[memoryview], spans: np.ndarray) -> list[Any]:
    """A tensor for each row of a column that `is_flat`. `spans` are the rows' elements in their shards' `memories`.

    Raises ValueError if a row holds part of an entry.
    """
    dtype, entry = column.kind.dtype, _entry_shape(column)
    counts, left_over = np.divmod(spans[:, 1] - spans[:, 0], math.prod(entry))
    if left_over.any():
        raise ValueError(f"a row's length does not fit the shape {column.kind.shape}")
    pieces = [memory[a:b] for memory, (a, b) in zip(memories, (spans * dtype.itemsize).tolist(), strict=True)]
    entries = np.frombuffer(bytearray().join(pieces), dtype).reshape(-1, *entry)
    return [torch.from_numpy(entries[a:b]) for a, b in itertools.pairwise([0, *counts.cumsum().tolist()])]


def no_entries(column: Column) -> np.ndarray:
    """What null stands for in an array column that `has_entries`."""
    return np.zeros((0, *_entry_shape(column)), column.kind.dtype)


def _entry_shape(column: Column) -> list[int]:
    return [length or 0 for length in column.kind.shape[1:]]
