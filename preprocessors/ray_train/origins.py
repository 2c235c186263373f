"""The trainer's datasets as Ray Datasets, and what a worker needs to open their sources itself."""

import os
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from ray.data import Dataset

from preprocessors import files
from preprocessors.ray_data.datasource import SourceDatasource
from preprocessors.ray_data.folders import ListingDatasource
from preprocessors.ray_data.packed import PackedDatasource
from preprocessors.ray_data.streams.facts import class_lists
from preprocessors.ray_data.tensors import is_list_of_numbers
from preprocessors.ray_train.recipe import Recipe
from preprocessors.sources import Source, SourceOptions, Stream, open_source
from preprocessors.sources.packed import PackedSource
from preprocessors.sources.shards.listing import is_list_of_shards
from preprocessors.sources.shared.listed_files import ListedFiles


@dataclass(frozen=True)
class Origin:
    """A source as the driver saw it. Each worker opens it again, with a Loader's options."""

    location: Any  # a dataset, or an absolute path, since workers have another working directory
    options: SourceOptions
    shown: str
    fingerprint: str
    classes: list[str] | None
    columns: list[str]
    lists: dict[str, pa.DataType]  # of numbers, which a Loader may give as Python's

    @classmethod
    def of(cls, source: Source, schema: pa.Schema) -> "Origin":
        shown = files.shown(source.location) if isinstance(source.location, str) else source.description
        lists = {field.name: field.type for field in schema if is_list_of_numbers(field.type)}
        return cls(source.location, source.options, shown, source.fingerprint, source.classes, schema.names, lists)

    def is_visible(self) -> bool:
        """A mount point with nothing mounted is an empty folder."""
        path = self.location
        if not isinstance(path, str) or files.is_uri(path):
            return True
        if is_list_of_shards([path]):  # It may be a pattern. Opening it says which files are missing.
            return True
        return os.path.isfile(path) or (os.path.isdir(path) and bool(os.listdir(path)))


def as_dataset(name: str, value: Any, recipe: Recipe, **cache: Any) -> Dataset:
    """A value of `datasets=`. Nothing is read yet but a manifest, a listing or the first rows."""
    value = value() if callable(value) else value
    if isinstance(value, Dataset):
        return value
    try:
        return _datasource(open_source(value, replace(_options_for(value, recipe), **cache))).to_dataset()
    except TypeError as error:
        raise TypeError(f"datasets[{name!r}]: {error}") from error


def _datasource(source: Source | Stream) -> SourceDatasource:
    if isinstance(source, Stream) and not source.repeatable:
        raise TypeError("It gives its rows only once. Pass an iterable that starts again, or pack it.")
    if isinstance(source, PackedSource):
        return PackedDatasource(source)
    if isinstance(source, ListedFiles) and not source.options.declared:  # Targets have to be parsed, row by row.
        return ListingDatasource(source)
    return SourceDatasource(source)


def _options_for(value: Any, recipe: Recipe) -> SourceOptions:
    """Files name their own image columns. A dataset's are those that the transform reads."""
    if recipe.images is None:
        return SourceOptions(columns=())
    processor = recipe.images.processor
    pipeline, staying = processor.pipeline, dict.fromkeys(processor.annotations.staying or ())
    names_its_own = isinstance(value, str | os.PathLike) or recipe.feeders_of_images()
    return SourceOptions(
        columns=() if names_its_own else list(dict.fromkeys(processor.columns.inputs)),
        targets={**(pipeline.targets or {}), **staying} if staying else pipeline.targets,
        mode=pipeline.options.mode,
        layout=pipeline.options.layout,
        exif=pipeline.options.exif,
        max_pixels=pipeline.decoding.max_pixels,
        on_error=pipeline.options.on_error,
    )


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
