"""A folder of images as a Dataset."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from ray.data import Dataset, ReadTask
from ray.data.block import BlockMetadata

from preprocessors import files
from preprocessors.ray_data.datasource import SourceDatasource, metadata_of, ranges, read_task
from preprocessors.ray_data.resources import in_waves
from preprocessors.ray_data.streams.order import take_rows
from preprocessors.sources import SourceOptions
from preprocessors.sources.folder.source import FolderSource
from preprocessors.sources.shared.listed_files import ListedFiles

_ENOUGH_BLOCKS, _MOST_ROWS = 128, 8192


def read_image_folder(
    path: str | os.PathLike[str],
    classes: Sequence[str] | None = None,
    *,
    filesystem: files.FileSystem = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """A Dataset of the images below `path`, with the columns "image", "label", "path" and "row_id".

    Args:
        classes, filesystem: As for `pack`.
        override_num_blocks: As for Ray's readers.

    Notes:
        "image" holds the path too. `TorchVisionPreprocessor` reads the file in its own task, so that a shuffle before
        it moves only names. Each subfolder is a class, and a flat folder has no "label". The class names are JSON in
        the schema's metadata, under "tvprep.classes".

        Tasks that read "image" find `filesystem`, or a URI's secrets, by themselves. No column holds a secret.
    """
    source = FolderSource(files.mount(path, filesystem), SourceOptions(classes=classes))
    blocks = min(override_num_blocks, len(source)) if override_num_blocks else None
    return ListingDatasource(source).to_dataset(override_num_blocks=blocks)


class ListingDatasource(SourceDatasource):
    """Its blocks hold paths, so its tasks read no file."""

    source: ListedFiles

    def __init__(self, source: ListedFiles) -> None:
        super().__init__(source)
        values = source.with_path(_public(source.paths), source.values)
        columns = {"image": source.paths, **values, "row_id": np.arange(len(source))}
        self._table = pa.table(columns, metadata=metadata_of(source))
        self.schema, self._nbytes = self._table.schema, self._table.nbytes

    def get_name(self) -> str:
        return "ImageFolder"  # in Ray's progress bars and stats

    def default_blocks(self) -> int:
        """A task costs Ray 10 ms, which for a million paths is more than all else."""
        return min(super().default_blocks(), in_waves(max(_ENOUGH_BLOCKS, len(self._table) / _MOST_ROWS)))

    def estimate_inmemory_data_size(self) -> int:
        return self._nbytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        count, tasks = len(self._table), list[ReadTask]()
        for rows in ranges(count, parallelism):
            metadata = BlockMetadata(len(rows), self._nbytes * len(rows) // count, None, input_files=None)
            schema = None if tasks else self.schema  # which has the class names
            tasks.append(read_task(take_rows, (self.stored(self._table), rows), metadata, schema, per_task_row_limit))
        return tasks


def _public(paths: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(paths, "^mounted://|://.*[@?]")).as_py():  # It takes seconds for a million.
        return paths
    return pa.array(map(files.public, paths.to_pylist()), paths.type)
