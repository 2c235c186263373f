"""A folder of images as a Dataset."""

import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from preprocessors import files
from preprocessors.ray_data import reach
from preprocessors.ray_data.packed import CLASSES_KEY
from preprocessors.ray_data.resources import in_waves
from preprocessors.storage import Listing, list_folder

_ROWS_PER_BLOCK = 1024  # about a second of work: enough to hide a task's start, little to redo


def read_image_folder(
    path: str | os.PathLike[str],
    classes: Sequence[str] | None = None,
    *,
    filesystem: files.FileSystem = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """The images below `path`, with the columns "image", "label", "path" and "row_id".

    "image" holds the path too. `TorchVisionPreprocessor` reads the file in its own task, so that a shuffle
    before it moves only names. Each subfolder is a class, `classes` fixes their numbers, and a flat folder
    has no "label". The class names are JSON in the schema's metadata, under "tvprep.classes".

    Tasks that read "image" find `filesystem`, or a URI's secrets, by themselves. No column holds a secret.
    """
    listing = list_folder(files.mount(path, filesystem), classes)
    return read_listing(listing, listing.root, override_num_blocks)


def read_listing(listing: Listing, path: str, override_num_blocks: int | None = None) -> Dataset:
    """`path` is the folder or the manifest that was listed."""
    blocks = min(override_num_blocks or in_waves(len(listing) / _ROWS_PER_BLOCK), len(listing))
    dataset = ray.data.read_datasource(ImageFolder(listing, path), override_num_blocks=blocks)
    return reach.send(dataset, path, listing.root)


class ImageFolder(Datasource):
    numbers_rows = True  # Its "row_id" is no data.

    def __init__(self, listing: Listing, path: str) -> None:
        super().__init__()
        self.listing, self.path, self.classes = listing, path, listing.classes
        labels = {} if listing.labels is None else {"label": listing.labels}
        metadata = None if listing.classes is None else {CLASSES_KEY: json.dumps(listing.classes)}
        paths, public = listing.paths, _public(listing.paths)
        columns = {"image": paths, **labels, "path": public, **listing.others, "row_id": np.arange(len(paths))}
        self._table = pa.table(columns, metadata=metadata)

    @property
    def columns(self) -> list[str]:
        return self._table.column_names

    def estimate_inmemory_data_size(self) -> int:
        return self._table.nbytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        edges = np.unique(np.linspace(0, len(self._table), parallelism + 1).astype(int)).tolist()
        return [_task(self._table[start:stop], per_task_row_limit) for start, stop in itertools.pairwise(edges)]


def _public(paths: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(paths, "^mounted://|://.*[@?]")).as_py():  # It takes seconds for a million.
        return paths
    return pa.array(map(files.public, paths.to_pylist()), paths.type)


def _task(rows: pa.Table, limit: int | None) -> ReadTask:
    rows = rows.take(np.arange(len(rows)))  # a slice would be pickled with the whole table
    metadata = BlockMetadata(num_rows=len(rows), size_bytes=rows.nbytes, exec_stats=None, input_files=None)
    return ReadTask(lambda: [rows], metadata, schema=rows.schema, per_task_row_limit=limit)
