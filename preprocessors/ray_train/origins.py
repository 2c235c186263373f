"""Where a dataset's rows lie, if a Loader could read them there."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from ray.data import Dataset

from preprocessors import files
from preprocessors.codecs import Decoding
from preprocessors.ray_data import internals
from preprocessors.ray_data.folders import ImageFolder, read_image_folder, read_listing
from preprocessors.ray_data.packed import CLASSES_KEY, PackedDatasource, read_packed
from preprocessors.ray_train.columns import is_list_of_numbers
from preprocessors.storage.format.columns import ARRAY, IMAGE, PLAIN
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.manifest import MANIFEST, refuse_unfinished
from preprocessors.storage.importers import CSV, format_of
from preprocessors.storage.importers.csv_manifest import list_manifest
from preprocessors.storage.options import SourceOptions
from preprocessors.storage.reading.folder_source import FolderSource

PACKED, FOLDER = "a packed dataset", "a folder of images"


@dataclass(frozen=True)
class Origin:
    """A packed dataset, a folder or a manifest, as the driver saw it."""

    kind: str
    path: str  # absolute, since workers have another working directory
    fingerprint: str
    rows: int
    classes: list[str] | None
    columns: list[str]
    image_columns: list[str]
    has_pixels: bool = False  # stored decoded
    skips: bool = False
    lists: dict[str, pa.DataType] = field(default_factory=dict)  # of numbers, which a Loader gives as Python's

    @classmethod
    def of(cls, datasource: Any) -> "Origin | None":
        if isinstance(datasource, ImageFolder):
            listing = datasource.listing
            fingerprint = FolderSource(listing, "image", Decoding(), 0).fingerprint
            kind = FOLDER if listing.names is None else CSV
            return cls(kind, datasource.path, fingerprint, len(listing), listing.classes, datasource.columns, ["image"])
        if not isinstance(datasource, PackedDatasource):
            return None
        manifest = datasource.manifest
        images = [column for column in manifest.columns if column.role == IMAGE]
        return cls(
            PACKED,
            datasource.directory.path,
            manifest.fingerprint,
            manifest.rows,
            manifest.classes,
            [*(column.name for column in manifest.columns), "row_id"],
            [column.name for column in images],
            has_pixels=any(column.kind.encoding == ARRAY for column in images),
            skips=datasource.on_error == "skip",
            lists={
                c.name: c.kind.type
                for c in manifest.columns
                if c.kind.encoding == PLAIN and is_list_of_numbers(c.kind.type)
            },
        )

    @property
    def shown(self) -> str:
        return files.shown(self.path)

    def is_visible(self) -> bool:
        directory = Directory(self.path)
        return directory.has(MANIFEST) if self.kind == PACKED else directory.remote or os.path.exists(self.path)


def as_dataset(name: str, value: Any) -> Dataset:
    """A value of `datasets=`. Nothing is read yet but a manifest or a listing."""
    value = value() if callable(value) else value
    if isinstance(value, Dataset):
        return value
    if not isinstance(value, str | os.PathLike):
        raise TypeError(
            f"datasets[{name!r}] is a {type(value).__name__}. Pass a Ray Dataset, or the path of a packed dataset, "
            "a folder of images or a CSV manifest. pack() takes a torch Dataset."
        )
    directory, found = Directory(value), format_of(value)
    if found == CSV:  # a missing file is a bad row, as the preprocessor's on_error decides
        return read_listing(list_manifest(value, SourceOptions(), "image", (), "skip"), directory.path)
    if found is not None:
        raise ValueError(f"datasets[{name!r}] is {found}. Pack it with pack() or `tvprep pack`, and pass the result.")
    if directory.has(MANIFEST):
        return read_packed(value)
    try:
        return read_image_folder(value)
    except FileNotFoundError:
        refuse_unfinished(directory)
        raise


def check_classes(datasets: dict[str, Dataset]) -> None:
    known = [(name, classes) for name, dataset in datasets.items() for classes in class_lists(dataset)]
    for name, classes in known[1:]:
        first, expected = known[0]
        if classes != expected:
            odd = sorted(set(classes) ^ set(expected))
            difference = f"Not in both: {', '.join(map(repr, odd[:5]))}" if odd else "They are in another order"
            raise ValueError(
                f"The classes of {name!r} are not those of {first!r}, so one label would mean two things. "
                f"{difference}. Give read_image_folder or pack the same classes= for both."
            )


def class_lists(dataset: Dataset) -> list[list[str]]:
    """Those of what it was read from, or else that in its schema, if that is known without running a task."""
    sources = [
        source for source in internals.datasources(dataset) if isinstance(source, ImageFolder | PackedDatasource)
    ]
    if sources:
        return [source.classes for source in sources if source.classes is not None]
    schema = dataset.schema(fetch_if_missing=False)
    metadata = getattr(getattr(schema, "base_schema", None), "metadata", None) or {}
    return [json.loads(metadata[CLASSES_KEY])] if CLASSES_KEY in metadata else []
