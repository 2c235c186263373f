"""Refuse to pack a dataset whose rows change from one call to the next, which would keep one draw for ever."""

import contextlib

import numpy as np

from preprocessors.pipeline.rows import generators
from preprocessors.sources.base import Source
from preprocessors.storage.writing.rows import stamp_of

_ROWS = 16
_TRIES = 8  # for each, where it drew from a generator. It may have seeded that itself, or seldom act on the draw.


def refuse_random_rows(source: Source) -> None:
    held = generators.held_by([source.location])
    with generators.borrowed(generators.global_states()):
        for number in np.linspace(0, len(source) - 1, min(len(source), _ROWS)).astype(int).tolist():
            if _varies(source, number, held):
                raise ValueError(
                    f"{source.name(number)} is different each time that the dataset gives it, as under a random "
                    "transform, and a pack would keep one draw for all epochs. Pack the dataset without its transform, "
                    "and give that to the Loader. To keep one draw, pack (dataset[i] for i in range(len(dataset)))."
                )


def _varies(source: Source, number: int, held: list[object]) -> bool:
    with contextlib.suppress(Exception):  # Packing the row will say what is wrong with it.
        before = generators.snapshot(held)
        first = stamp_of(source.row(number), source.options)
        tries = 1 if generators.snapshot(held) == before else _TRIES
        return any(stamp_of(source.row(number), source.options) != first for _ in range(tries))
    return False
