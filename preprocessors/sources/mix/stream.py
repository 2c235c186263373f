"""A mix of which some source is a stream."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from preprocessors.errors import BadImage
from preprocessors.ops.rng import digest
from preprocessors.sources.base import Source, SourceOptions, Stream, register
from preprocessors.sources.mix import Mix
from preprocessors.sources.mix.parts import Mixed
from preprocessors.sources.mix.source import MixedSource
from preprocessors.sources.shared.checking import RowChecker
from preprocessors.storage.writing.rows import NumberedRows, Row

_RUNS = 16  # that a source which is costly to read at random has mixed at a time


@register
class MixedStream(Mixed[Source | Stream], Stream):
    _order: int | None = None

    def __init__(self, location: Mix, options: SourceOptions) -> None:
        super().__init__(location, options)
        self.repeatable = all(part.repeatable for part in self.parts)
        self.runs_user_code = self.repeatable and any(part.runs_user_code for part in self.parts)

    @classmethod
    def accepts(cls, location: Any) -> bool:
        return isinstance(location, Mix) and not MixedSource.accepts(location)

    def announce(self, epoch: int, order: int | None) -> None:
        self._order = order
        for part in self.parts:
            if isinstance(part, Stream):
                part.announce(epoch, order)

    @functools.cached_property
    def _checker(self) -> RowChecker:
        """Its parts have been looked at. A look at its own rows would begin a pass before the order is known."""
        options = replace(self.options, targets=self.targets or self.options.targets, read_as=self.mode)
        checker = RowChecker(replace(options, columns=options.columns or self.image_columns), self.place)
        checker.names = self._names
        return checker

    def rows(self, shard: None) -> Iterator[Row | BadImage]:
        """Until all parts have ended once, or one that cannot start again has."""
        rounds, credit = [0] * len(self.parts), np.zeros(len(self.parts))
        running = [self._round(part, 0) for part in range(len(self.parts))]
        due = [self._first(part, rows) for part, rows in enumerate(running)]
        while True:
            credit += self.weights
            credit[part := int(credit.argmax())] -= 1
            number, row = due[part]
            if isinstance(row, BadImage):
                yield BadImage(f"{self.parts[part].name(number)} of source {part}: {row}")
            else:
                yield self._completed(row)
            if (following := next(running[part], None)) is None:
                rounds[part] += 1
                if all(rounds) or not self.parts[part].repeatable:
                    return
                running[part] = self._round(part, rounds[part])
            due[part] = following or self._first(part, running[part])

    def _first(self, part: int, rows: NumberedRows) -> tuple[int, Row | BadImage]:
        if (first := next(rows, None)) is None:
            raise ValueError(f"Source {part} of the mix gives no rows, or none when it is started again. Leave it out.")
        return first

    def _round(self, number: int, turn: int) -> NumberedRows:
        part = self.parts[number]
        if isinstance(part, Stream):
            return part.one_pass()
        if self._order is None:
            return part.checked_rows(range(len(part)))
        rng = np.random.default_rng(digest(self._order, number, turn) % 2**64)
        runs = np.split(np.arange(len(part)), part.shard_starts[1:] if part.remote else [])
        runs = [runs[run] for run in rng.permutation(len(runs))]
        windows = (np.concatenate(runs[start : start + _RUNS]) for start in range(0, len(runs), _RUNS))
        return part.checked_rows(row for window in windows for row in rng.permutation(window).tolist())
