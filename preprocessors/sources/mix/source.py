"""A mix of sources that have their rows by number."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded, Pixels
from preprocessors.sources.base import Source, SourceOptions, register
from preprocessors.sources.mix import Mix
from preprocessors.sources.mix.interleaving import MOST_ROWS, parts_at, places_of
from preprocessors.sources.mix.parts import Mixed
from preprocessors.sources.opening import format_of
from preprocessors.sources.shared.collation import Rows, cells_of
from preprocessors.sources.shared.seek_indexes import SeekIndexCache
from preprocessors.storage.writing.rows import NumberedRows, Row

_ROWS_AT_ONCE = 256


@register
class MixedSource(Mixed[Source], Source):
    """Its rows are those of one epoch in order, so a part's row that comes several times has as many numbers."""

    def __init__(self, location: Mix, options: SourceOptions) -> None:
        super().__init__(location, options)
        sizes = list(map(len, self.parts))
        if not all(sizes):
            raise ValueError(f"Source {sizes.index(0)} of the mix has no rows. Leave it out.")
        total = max(size / weight for size, weight in zip(sizes, self.weights, strict=True))
        if total > MOST_ROWS:
            raise ValueError(
                f"An epoch of the mix would have {math.ceil(total):,} rows, over the limit of {MOST_ROWS:,}. "
                "Give the large sources more weight."
            )
        self.counts = [max(size, round(total * weight)) for size, weight in zip(sizes, self.weights, strict=True)]
        self.nbytes = sum(part.nbytes * count // len(part) for part, count in zip(self.parts, self.counts, strict=True))
        self.runs_user_code = any(part.runs_user_code for part in self.parts)
        self.remote = any(part.remote for part in self.parts)
        self.targets_upright = any(part.targets_upright for part in self.parts)
        self.fingerprint = xxhash.xxh3_64_hexdigest(ascii([[p.fingerprint for p in self.parts], self.counts]).encode())
        self.seek_indexes: Any = _SeekIndexes([part.seek_indexes for part in self.parts])

    @classmethod
    def accepts(cls, location: Any) -> bool:
        return isinstance(location, Mix) and all(issubclass(format_of(part), Source) for part in location.sources)

    def __len__(self) -> int:
        return sum(self.counts)

    def numbers_of(self, part: int, rows: np.ndarray) -> np.ndarray:
        """Those that a part's rows have when they first come."""
        return places_of(part, rows, self.counts)

    def by_part(self, rows: Any) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each part that has some of these rows, their positions among them, and their numbers there."""
        parts, turns = parts_at(np.asarray(rows, np.int64), self.counts)
        for part in np.unique(parts).tolist():
            positions, size, count = np.flatnonzero(parts == part), len(self.parts[part]), self.counts[part]
            rounds, own = np.divmod(turns[positions], size)
            # The rows of a last, short round are from all over, as they may be sorted by class.
            yield part, positions, np.where(rounds < count // size, own, own * size // (count % size or 1))

    def name(self, row: int) -> str:
        ((part, _, (own,)),) = self.by_part([row])
        return f"{self.parts[part].name(int(own))} of source {part}"

    def row(self, number: int) -> Row:
        ((_, row),) = self._numbered([[number]])
        if isinstance(row, BadImage):
            raise row
        return row

    def column(self, name: str) -> np.ndarray:
        return self._for_all_rows([part.column(name) for part in self.parts])

    @functools.cached_property
    def image_sizes(self) -> np.ndarray:
        return self._for_all_rows([part.image_sizes for part in self.parts])

    def check_unchanged(self) -> None:
        for part in self.parts:
            part.check_unchanged()

    def will_need(self, rows: np.ndarray) -> None:
        for part, _, own in self.by_part(rows):
            self.parts[part].will_need(own)

    def read(self, rows: np.ndarray) -> Rows:
        return self.read_bundled(rows, {})

    def read_bundled(self, rows: np.ndarray, bundles: Any) -> Rows:
        """`bundles` are by part."""
        reads, kept, bad = [], [], []
        for part, positions, own in self.by_part(rows):
            source = self.parts[part]
            read = source.read_bundled(own, bundles[part]) if bundles.get(part) else source.read(own)
            bad += [BadRow(int(positions[row.position]), row.cause) for row in read.bad]
            reads.append(_without_pixels(read, source, own))
            kept.append(positions[read.kept])
        order, reads = np.argsort(np.concatenate(kept)), [read for read in reads if len(read.kept)] or reads
        images = {name: _images([read.images[name] for read in reads], order) for name in reads[0].images}
        names = [name for name in self._names if name not in images]
        columns = {name: self._column(name, reads, order) for name in names}
        return Rows(images, columns, np.concatenate(kept)[order], sorted(bad, key=lambda row: row.position))

    def chunks(self, shards: Sequence[range], size: int) -> Iterator[tuple[np.ndarray, Rows]]:
        return self._chunks_by_reading(shards, size)

    def _column(self, name: str, reads: list[Rows], order: np.ndarray) -> torch.Tensor | list[Any]:
        """A list in every batch, unless all parts have it."""
        values = [read.columns.get(name, [None] * len(read.kept)) for read in reads]
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        is_common = all(name in part.column_names for part in self.parts)
        if is_common and len(tensors) == len(values) and len({each.shape[1:] for each in tensors}) == 1:
            return torch.cat(tensors)[order]
        return _in_order(map(cells_of, values), order)

    def _for_all_rows(self, values: list[np.ndarray]) -> np.ndarray:
        whole = np.empty((len(self), *values[0].shape[1:]), np.result_type(*values))
        for part, positions, own in self.by_part(np.arange(len(self))):
            whole[positions] = values[part][own]
        return whole

    def _numbered(self, shards: Sequence[Iterable[int]]) -> NumberedRows:
        numbers = itertools.chain(*shards)
        while some := list(itertools.islice(numbers, _ROWS_AT_ONCE)):
            due: dict[int, NumberedRows] = {}
            for part, positions, own in self.by_part(some):
                due |= dict.fromkeys(positions.tolist(), self.parts[part].checked_rows(own.tolist()))
            for position, number in enumerate(some):
                _, row = next(due[position])
                yield number, row if isinstance(row, BadImage) else self._completed(row)


class _SeekIndexes:
    """Those of all parts, for a Loader's worker processes."""

    def __init__(self, caches: list[SeekIndexCache]) -> None:
        self._caches = caches

    def share(self, processes: int) -> None:
        for cache in self._caches:
            cache.share(processes)

    def take_news(self) -> list[Any]:
        return [cache.take_news() for cache in self._caches]

    def learn(self, news: list[Any]) -> None:
        for cache, own in zip(self._caches, news, strict=True):
            cache.learn(own)


def _without_pixels(read: Rows, source: Source, asked: np.ndarray) -> Rows:
    """Those of a raw pack become PIL images, which can stand in one list with files."""
    for name, images in read.images.items():
        if isinstance(images, Pixels):
            read.images[name] = [source.row(number)[name] for number in asked[read.kept].tolist()]
    return read


def _images(images: list[Any], order: np.ndarray) -> Any:
    if not all(isinstance(each, Encoded) for each in images):
        return _in_order((each.files if isinstance(each, Encoded) else each for each in images), order)
    files, indexes = _in_order((each.files for each in images), order), _in_order((e.indexes for e in images), order)
    return Encoded(files, np.concatenate([each.headers for each in images])[order], indexes)


def _in_order(parts: Iterable[Sequence[Any]], order: np.ndarray) -> list[Any]:
    cells = list(itertools.chain(*parts))
    return [cells[place] for place in order.tolist()]
