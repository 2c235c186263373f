"""Loose image files that a folder or a manifest lists."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from preprocessors import files
from preprocessors.errors import BadImage, BadRow
from preprocessors.sources.base import Source, SourceOptions
from preprocessors.sources.shared.classes import printable
from preprocessors.sources.shared.collation import Rows
from preprocessors.sources.shared.image_sizes import sizes_of_files
from preprocessors.sources.shared.seek_indexes import IndexedFile, to_encoded
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.writing.rows import Row

_SAMPLED_FILES = 64
_REQUESTS = 16  # at once, to an object store


class ListedFiles(Source):
    """It reads whole columns at a time, since a tiny file takes less time than a row's dict."""

    numbers_labels = has_schema = True
    root: str
    names: pa.LargeStringArray  # of the images, which stay the same when the dataset moves

    def __init__(
        self,
        location: Any,
        options: SourceOptions,
        root: str,
        paths: pa.LargeStringArray,  # absolute paths or URIs
        values: dict[str, pa.Array],  # the other columns
    ) -> None:
        super().__init__(location, options)
        self.root, self.paths, self.values = root, paths, values
        self._image, self.mode, self.targets = image_column(self.image_columns[:1]), "RGB", {}
        self.remote = files.is_uri(root) or files.is_uri(paths[0].as_py())
        self._numbers: dict[str, np.ndarray] = {}
        for name, column in values.items():
            if pa.types.is_primitive(column.type) and not column.null_count:
                self._numbers[name] = column.to_numpy()
            elif pa.types.is_fixed_size_list(column.type):
                self._numbers[name] = column.flatten().to_numpy().reshape(len(column), -1)

    def __len__(self) -> int:
        return len(self.paths)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers the files' names and order, not their bytes."""
        return xxhash.xxh3_64_hexdigest("\0".join(self.names.to_pylist()).encode())

    @functools.cached_property
    def nbytes(self) -> int:
        """Estimated from a sample, since asking a million files for their sizes takes seconds."""
        sample = np.unique(np.linspace(0, len(self) - 1, _SAMPLED_FILES).astype(np.int64))
        total = 0
        for system, inner in map(files.locate, self.paths.take(sample).to_pylist()):
            with contextlib.suppress(OSError, ValueError):
                total += system.get_file_info(inner).size or 0
        return total * len(self) // len(sample)

    def column(self, name: str) -> np.ndarray:
        numeric = [name for name, values in self._numbers.items() if values.ndim == 1]
        if name not in numeric:
            raise ValueError(
                f"The source has no numeric column {name!r} without gaps, only {numeric}. "
                "Class folders, or a manifest's labels, make the column 'label'."
            )
        return self._numbers[name].copy()

    def name(self, row: int) -> str:
        return f"Row {row} ({files.shown(self.paths[int(row)].as_py())})"

    def with_path(self, path: Any, values: dict[str, Any]) -> dict[str, Any]:
        """In the order of the columns, where "path" follows the label."""
        return {**({LABEL: values[LABEL]} if LABEL in values else {}), "path": path, **values}

    def row(self, number: int) -> Row:
        values = {
            name: self._numbers[name][number] if pa.types.is_fixed_size_list(column.type) else column[number].as_py()
            for name, column in self.values.items()
        }
        return {self._image: self.paths[number].as_py(), **self.with_path(self.names[number].as_py(), values)}

    def read(self, rows: np.ndarray) -> Rows:
        rows = np.asarray(rows, np.int64)
        paths = self.paths.take(rows).to_pylist()
        if self.remote:
            with ThreadPoolExecutor(_REQUESTS) as pool:
                results = list(pool.map(self._open, rows.tolist(), paths))
        else:
            results = list(map(self._open, rows.tolist(), paths))
        bad = [BadRow(i, result) for i, result in enumerate(results) if isinstance(result, str)]
        good = {i: result for i, result in enumerate(results) if not isinstance(result, str)}
        kept = np.fromiter(good, np.int64, len(good))
        values = {name: self._take(name, rows[kept]) for name in self.values}
        columns = self.with_path([files.public(paths[i]) for i in good], values)
        return Rows({self._image: to_encoded(list(good.values()))}, columns, kept, bad)

    def chunks(self, shards: Sequence[range], size: int) -> Iterator[tuple[np.ndarray, Rows]]:
        return self._chunks_by_reading(shards, size)

    def _sizes_in(self, rows: range) -> np.ndarray:
        return sizes_of_files(self.paths[rows.start : rows.stop].to_pylist(), self.read, rows, self.options)

    def _take(self, name: str, rows: np.ndarray) -> torch.Tensor | list[Any]:
        if name in self._numbers:
            return torch.from_numpy(self._numbers[name][rows])
        return self.values[name].take(rows).to_pylist()

    def _open(self, row: int, path: str) -> IndexedFile | str:
        """The file, or why it is bad."""
        try:
            return self.seek_indexes.open(row, path)
        except BadImage as error:
            return str(error)


def image_column(columns: Sequence[str]) -> str:
    """The name that `columns` gives to the images of a source that has no name for them."""
    if len(columns) != 1 or columns[0] in (LABEL, "path", "row_id"):
        raise ValueError(f"A folder has one image column, besides 'label' and 'path', but columns={list(columns)}.")
    return columns[0]


def to_path_array(paths: list[str]) -> pa.LargeStringArray:
    try:
        return pa.array(paths, pa.large_string())
    except UnicodeEncodeError:  # Arrow's strings are UTF-8. A URI can spell any other name.
        return pa.array([path if printable(path) == path else Path(path).as_uri() for path in paths], pa.large_string())
