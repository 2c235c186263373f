"""Read rows from a packed dataset."""

import contextlib
import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from preprocessors import codecs, files
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import HEIGHT, WIDTH, ChannelsLast, Encoded, Pixels
from preprocessors.sources.base import Bundles, Source, SourceOptions
from preprocessors.sources.shared.classes import match_classes
from preprocessors.sources.shared.collation import Rows
from preprocessors.storage.format import kernels
from preprocessors.storage.format.cells import array_rows, no_entries, split_entries
from preprocessors.storage.format.columns import ARRAY, ENCODED, IMAGE, LABEL, PLAIN, VALUE, Column
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import MANIFEST, RESTORE, DatasetError, open_dataset
from preprocessors.storage.format.native import HASH
from preprocessors.storage.format.shards import check_inside, damage, numbers_in, read_numbers
from preprocessors.storage.reading.bundles import BundleMapper
from preprocessors.storage.reading.cache import ShardCache
from preprocessors.storage.reading.mapping import MappedShards, ShardMapper
from preprocessors.storage.writing.pictures import to_pillow
from preprocessors.storage.writing.rows import Row


class PackedSource(Source):
    """Maps a shard when a row of it is first read, and verifies each row the first time."""

    description = "a packed dataset"
    numbers_labels = has_schema = True

    def __init__(self, path: str | os.PathLike[str], options: SourceOptions, fingerprint: str | None = None) -> None:
        self.directory = directory = Directory(path)
        self.manifest = manifest = open_dataset(directory)
        if fingerprint not in (None, manifest.fingerprint):
            raise DatasetError(f"The dataset {directory} was replaced while in use. Open it again.")
        for info in manifest.shards:
            check_inside(directory, info)
        self._given, columns, classes = options, options.columns, options.classes
        self._starts, self._decoding = manifest.starts, options.decoding
        self.shard_starts, self.remote = self._starts[:-1].copy(), directory.remote
        self.fingerprint, self.nbytes = manifest.fingerprint, manifest.nbytes
        self.targets, self.mode = manifest.targets, manifest.packing.get("read_as", "RGB")
        self.targets_upright = bool(self.targets and manifest.packing.get("exif", True))
        if self.targets and options.targets is None:
            options = replace(options, targets=self.targets, exif=True)
        ragged = {c.name: c.kind.shape for c in manifest.columns if c.kind.is_ragged and c.role == VALUE}
        options = replace(options, shapes={**ragged, **options.shapes}, read_as=manifest.packing.get("read_as"))
        super().__init__(directory.path, options)
        try:
            self._layout = BufferLayout(manifest.columns)
        except ValueError as error:  # a type that the format has not
            raise DatasetError(f"The manifest of {directory} is damaged ({error}). {RESTORE}") from error
        self._cache = ShardCache(directory, options.cache_dir, options.cache_bytes) if directory.remote else None
        self._mapper = ShardMapper(directory, manifest, self._layout, self._cache)
        self._bundles = self._cache and BundleMapper(directory, manifest, self._layout, self._cache)
        self._columns = {column.name: column for column in manifest.columns}

        self.image_columns = [column.name for column in manifest.columns if column.role == IMAGE]
        if missing := [name for name in columns if name not in self.image_columns]:
            raise ValueError(
                f"{directory} has no image column {missing[0]!r}. Set columns= to some of {self.image_columns}."
            )
        asked = [self._columns[name] for name in dict.fromkeys(columns)]
        self._images = [(column, self._image_steps(column)) for column in asked if column.kind.is_picture]
        self._arrays = [column for column in asked if not column.kind.is_picture]
        self._image_table = np.array([steps for _, steps in self._images], np.int64).reshape(-1, 3)
        others = [column for column in manifest.columns if column.name not in columns]
        copied = {column.name: steps for column in others if (steps := self._copy_steps(column))}
        self._value_table = np.array([(*steps, 0) for steps in copied.values()], np.int64).reshape(-1, 3)
        places = {name: k for k, name in enumerate(copied)}
        self._others = [(c, places.get(c.name), c.kind.dtype if c.kind.is_numeric else None) for c in others]

        self.classes, self._numbers = manifest.classes, None
        if classes is not None and LABEL in self._columns and self._columns[LABEL].role == VALUE:
            if self._columns[LABEL].kind.type in (pa.string(), pa.large_string()):
                raise ValueError(f"The labels of {directory} are text. To number them, pass classes= to pack.")
            numbers = match_classes(manifest.classes or [], classes, str(directory))
            self.classes = list(classes)
            self._numbers = None if numbers == list(range(len(numbers))) else np.array(numbers)
        elif classes is not None and self.targets and list(classes) != manifest.classes:
            raise ValueError(f"The targets of {directory} cannot be renumbered when read. Pass classes= to pack.")

    def _image_steps(self, column: Column) -> tuple[int, int, int]:
        step, name = self._layout.step, column.name
        if column.kind.encoding == ENCODED:
            return step[name, "data", "values"], step[name, "header", "item", "values"], 0
        return step[name, "data", "item", "values"], step[name, "shape", "item", "values"], column.kind.shape[2] or 0

    def _copy_steps(self, column: Column) -> tuple[int, int] | None:
        """How the kernel copies this column, if it can."""
        kind, step = column.kind, self._layout.step
        if column.nullable or kind.is_ragged or column.role not in (VALUE, IMAGE):
            return None
        if kind.encoding == ARRAY:
            return step[column.name, "data", "item", "values"], math.prod(n or 0 for n in kind.shape)
        if kind.is_numeric or kind.type in (pa.string(), pa.large_string()):
            return step[column.name, "values"], 1 if kind.is_numeric else kernels.TEXT
        return None

    @classmethod
    def accepts(cls, location: Any) -> bool:
        return isinstance(location, str | os.PathLike) and Directory(location).has(MANIFEST)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSource, (self.location, self._given, self.fingerprint)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def row(self, number: int) -> Row:
        """Arrow scalars keep their exact type."""
        place, inner = self._place_of(number)
        shard = self._mapper.open(place)
        if len(shard.damaged(inner, inner + 1)):
            raise BadImage(damage(shard.info))
        row = {}
        for name, column in self._columns.items():
            stored = shard.arrays[name]
            value = stored[inner] if column.kind.encoding == PLAIN else _value(column, stored, inner)
            if column.role == IMAGE and isinstance(value, torch.Tensor):
                value = to_pillow(value.numpy(), "HWC") if column.kind.is_picture else _channels_last(value)
            row[name] = value
        if self._numbers is not None:
            row[LABEL] = self._renumbered_cell(_value(self._columns[LABEL], shard.arrays[LABEL], inner))
        return row

    def column(self, name: str) -> np.ndarray:
        numeric = [c.name for c in self._columns.values() if c.kind.is_numeric and not c.kind.shape and not c.nullable]
        if name not in numeric:
            raise ValueError(
                f"{self.directory} has no column {name!r} of numbers without nulls, only {numeric}. "
                "Pack it with one; classes= turns labels that are text into numbers."
            )
        values, place = np.empty(len(self), self._columns[name].kind.dtype), list(self._columns).index(name)
        for number, info in enumerate(self.manifest.shards):
            stored = read_numbers(self.directory, info, self.manifest.columns, place)
            stored = self._numbers_by_row(number, name) if stored is None else stored
            if len(stored) != info.rows:
                raise DatasetError(f"The column {name!r} of {self.directory} cannot be read. {damage(info)}")
            values[self._starts[number] : self._starts[number + 1]] = stored
        return self._renumbered(values) if name == LABEL else values

    def _sizes_in(self, rows: range) -> np.ndarray:
        if self._arrays:
            return super()._sizes_in(rows)
        (column, (_, step, is_raw)), (number, _) = self._images[0], self._place_of(rows.start)
        if self._bundles:
            stored = np.frombuffer(self._bundles.ranges(number).buffer(step), "<i8")
        else:
            stored = self._mapper.open(number).arrays[column.name].field("shape" if is_raw else "header").values
        headers = np.asarray(stored)[: 3 * len(rows)].reshape(-1, 3)
        return headers[:, :2] if is_raw else codecs.upright_sizes(headers, self._decoding)

    def _numbers_by_row(self, number: int, name: str) -> np.ndarray:
        """Where a shard has no good checksum for the column, those of its rows decide. That reads its images too."""
        shard, info = self._mapper.open(number), self.manifest.shards[number]
        stored = shard.arrays[name]
        values = np.zeros(0) if stored.null_count else numbers_in(self._columns[name], stored)
        if len(damaged := shard.damaged(0, info.rows)):
            row = self._starts[number] + damaged[0]
            raise DatasetError(f"Row {row} ({self.directory}) has no {name!r} that can be trusted. {damage(info)}")
        return values

    def name(self, row: int) -> str:
        place = str(self.directory)
        if "path" in self._columns:
            with contextlib.suppress(DatasetError, OSError):
                if isinstance(path := self._path_of(row), str):
                    place = f"{files.shown(path)} in {place}"
        return f"Row {row} ({place})"

    def _place_of(self, row: int) -> tuple[int, int]:
        """Its shard's number, and its own within that."""
        (number,) = self._mapper.shards_of(np.array([row]))
        return number, int(row - self._starts[number])

    def _path_of(self, row: int) -> Any:
        number, inner = self._place_of(row)
        if self._bundles and number not in self._mapper.current.shards:
            shard, _ = self._bundles.ranges(number).rows(inner, inner + 1)
        else:
            shard = self._mapper.open(number)
        return None if len(shard.damaged(inner, inner + 1)) else shard.arrays["path"][inner].as_py()

    def check_unchanged(self) -> None:
        self._mapper.check_unchanged(range(len(self.manifest.shards)))

    def will_need(self, rows: np.ndarray) -> None:
        if self._cache:
            self._cache.prefetch([self.manifest.shards[number] for number in self._mapper.shards_of(rows)])

    def will_need_bundles(self, bundles: Bundles) -> None:
        if self._bundles:
            self._bundles.prefetch(*bundles)

    def read(self, rows: np.ndarray) -> Rows:
        rows = np.array(rows, np.int64)  # contiguous and writable, so that the kernel is compiled only once
        return self._read(rows, rows, self._mapper.for_reading(rows))

    def read_bundled(self, rows: np.ndarray, bundles: Bundles) -> Rows:
        return self._read(rows, *self._bundles.including(rows, *bundles)) if self._bundles else self.read(rows)

    def _read(self, rows: np.ndarray, numbers: np.ndarray, mapped: MappedShards) -> Rows:
        """`numbers` are those that the rows have in `mapped`."""
        failed, places, spans, views, copied, bounds = kernels.gather(
            numbers,
            mapped.starts,
            mapped.tables,
            self._layout.steps,
            self._image_table,
            self._value_table,
            float(self._decoding.max_pixels),
            HASH,
        )
        if failed:
            return self._read_again(rows, numbers, mapped, places, views)

        images: dict[str, Encoded | Pixels | torch.Tensor | list[Any]] = {}
        for k, (column, (data, _, channels)) in enumerate(self._images):
            if channels:
                images[column.name] = Pixels(views[k], channels, torch.uint8, mapped)
            else:
                index = self._layout.step[column.name, "index", "values"]
                memory = [mapped.shards[number].memory for number in places[1].tolist()]
                images[column.name] = Encoded(
                    [m[data][a:b] for m, a, b in zip(memory, *spans[data].T.tolist(), strict=True)],
                    views[k, :, 1:4].copy(),
                    [
                        m[index][a:b] if a < b else None
                        for m, a, b in zip(memory, *spans[index].T.tolist(), strict=True)
                    ],
                )
        for column in self._arrays:
            images[column.name] = list(map(_channels_last, self._one_by_one(column, rows, mapped, places)))

        columns: dict[str, torch.Tensor | list[Any]] = {}
        edges = bounds.tolist()
        for column, place, dtype in self._others:
            if column.is_flat:
                columns[column.name] = self._entries(column, mapped, places, spans)
            elif place is None:
                columns[column.name] = self._one_by_one(column, rows, mapped, places)
            elif dtype is None:
                texts = str(copied[edges[place][0] : edges[place][1]].data, "utf-8", "replace").split("\0")[:-1]
                # There are more if a text holds the separator itself.
                is_split = len(texts) == len(rows)
                columns[column.name] = texts if is_split else self._one_by_one(column, rows, mapped, places)
            else:
                values = np.ndarray((len(rows), *column.kind.shape), dtype, copied, edges[place][0])  # type: ignore[arg-type]
                columns[column.name] = torch.from_numpy(self._renumbered(values) if column.name == LABEL else values)
        return Rows(images, columns, np.arange(len(rows)), [])

    def _read_again(
        self, rows: np.ndarray, numbers: np.ndarray, mapped: MappedShards, places: np.ndarray, views: np.ndarray
    ) -> Rows:
        """Map the missing shards, or else leave out the bad rows."""
        status = places[0]
        if np.isin(status, (kernels.NOT_MAPPED, kernels.NO_SUCH_ROW)).any():
            return self._read(rows, numbers, self._mapper.including(self._mapper.shards_of(rows)))
        damaged = status == kernels.DAMAGED
        self._mapper.check_unchanged(self._mapper.shards_of(rows[damaged]))
        if self._cache:  # The damage may be in the copy alone.
            for number in set(places[1, damaged].tolist()):
                self._cache.discard(mapped.shards[number].info)
        kept = np.flatnonzero(status == kernels.GOOD)
        result = self._read(rows[kept], numbers[kept], mapped)
        result.kept = kept[result.kept]
        result.bad = [BadRow(i, self._cause(status[i], rows[i], views[:, i])) for i in np.flatnonzero(status).tolist()]
        return result

    def _cause(self, status: int, row: int, views: np.ndarray) -> str:
        if status == kernels.NO_IMAGE:
            name = self._images[int(np.argmin(views[:, HEIGHT]))][0].name
            return f"The image in column {name!r} is null. Pack the dataset without this row."
        if status == kernels.TOO_LARGE:
            try:
                for view in views.tolist():
                    self._decoding.check_size(view[HEIGHT], view[WIDTH])
            except BadImage as error:
                return str(error)
        return self._damage(row)

    def _damage(self, row: int) -> str:
        return damage(self.manifest.shards[self._place_of(row)[0]])

    def _entries(self, column: Column, mapped: MappedShards, places: np.ndarray, spans: np.ndarray) -> list[Any]:
        step = self._layout.step[column.name, "data", "item", "values"]
        try:
            return split_entries(column, [mapped.shards[n].memory[step] for n in places[1].tolist()], spans[step])
        except ValueError as error:
            raise DatasetError(f"The column {column.name!r} of {self.directory} is damaged. {RESTORE}") from error

    def _one_by_one(self, column: Column, rows: np.ndarray, mapped: MappedShards, places: np.ndarray) -> list[Any]:
        values = []
        for row, number, inner in zip(rows, *places[1:3].tolist(), strict=True):
            stored = mapped.shards[number].arrays[column.name]
            try:
                values.append(_value(column, stored, inner))
            except (ValueError, TypeError, OverflowError) as error:  # under a checksum that was made to fit
                where = f"Row {row} ({self.directory}), column {column.name!r}"
                raise DatasetError(f"{where}: {error}. {self._damage(row)}") from error
        if column.has_entries:
            is_array = column.kind.encoding == ARRAY
            values = [(torch.from_numpy(no_entries(column)) if is_array else []) if v is None else v for v in values]
        if column.name == LABEL and self._numbers is not None:
            return list(map(self._renumbered_cell, values))
        return values

    def _renumbered_cell(self, label: Any) -> Any:
        return None if label is None else self._renumbered(np.asarray(label)).tolist()

    def _renumbered(self, labels: np.ndarray) -> np.ndarray:
        """Labels that name no class, such as -1, stay as they are."""
        if self._numbers is None:
            return labels
        if labels.dtype.kind not in "iu":
            raise ValueError(f"classes= cannot renumber labels of type {labels.dtype}. Leave it out.")
        known = (labels >= 0) & (labels < len(self._numbers))
        return np.where(known, self._numbers[labels * known], labels)


def _channels_last(image: torch.Tensor | None) -> ChannelsLast | None:
    return None if image is None else image.numpy().view(ChannelsLast)


def _value(column: Column, stored: pa.Array, row: int) -> Any:
    cell = stored[row]
    if column.kind.encoding == PLAIN or not cell.is_valid:
        return cell.as_py()
    if column.kind.encoding == ARRAY:
        return torch.from_numpy(np.array(array_rows(stored.slice(row, 1))[0]))
    return cell["data"].as_py()
