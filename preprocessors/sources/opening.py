"""Choose the format of whatever a caller gives as a source."""

import functools
import importlib
import os
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preprocessors import files
from preprocessors.sources.base import FORMATS, Source, SourceOptions, Stream
from preprocessors.sources.datasets.source import DatasetSource
from preprocessors.sources.folder.source import FolderSource
from preprocessors.sources.iterable import IterableStream
from preprocessors.sources.packed import PackedSource
from preprocessors.sources.paired.source import mounted
from preprocessors.sources.shards.listing import TAR, is_list_of_shards, list_shards
from preprocessors.sources.shards.parquet import ParquetSource
from preprocessors.sources.shards.tar import TarSource

# Each of these accepts much, so they are asked after the registered formats, and in this order.
_GENERAL_FORMATS: tuple[type[Source | Stream], ...] = PackedSource, FolderSource, DatasetSource, IterableStream
_DEFAULTS = SourceOptions()


def open_source(
    source: Any, options: SourceOptions = _DEFAULTS, filesystem: files.FileSystem = None
) -> Source | Stream:
    """`source` is a path, a URI or a dataset. `filesystem` holds that path, and the `image_folder`."""
    if isinstance(source, str | os.PathLike):
        source = files.mount(source, filesystem)
    elif isinstance(source, Mapping):
        source = mounted(source, filesystem)
    if options.image_folder is not None:
        options = replace(options, image_folder=files.absolute(files.mount(options.image_folder, filesystem)))
    found = format_of(source)
    if found in (FolderSource, DatasetSource) and (listing := list_shards(source, filesystem)):
        source, found = listing, TarSource if listing.suffix == TAR else ParquetSource
    refuse_unused(options, found.own_options)
    opened = found(source, options)
    if opened.root:
        files.expect_folder(opened.root)
    return opened


def format_of(source: Any) -> type[Source | Stream]:
    """Shards count as a folder or a list here, since it takes a listing to tell."""
    if isinstance(source, type):
        raise TypeError(f"{source.__name__} is a class. Pass a dataset made from it: {source.__name__}(...).")
    _import_formats()
    # A server may refuse the request for a pack's manifest below a file's address.
    is_download = isinstance(source, str) and files.is_web(source) and is_list_of_shards([source])
    general = (FolderSource,) if is_download else _GENERAL_FORMATS
    found = next((each for each in (*FORMATS, *general) if each.accepts(source)), None)
    if found is None:
        raise TypeError(
            f"A {type(source).__name__} is no source of rows. Pass a path, a URI, or an object with __len__ and "
            "__getitem__ that gives dicts or (image, label) pairs."
        )
    return found


def refuse_unused(options: SourceOptions, used: tuple[str, ...] = ()) -> None:
    """Raise for an option that only other formats have a use for."""
    _import_formats()
    for name in (name for each in FORMATS for name in each.own_options):
        if getattr(options, name) is not None and name not in used:
            users = " or ".join(sorted(each.description for each in FORMATS if name in each.own_options)[::-1])
            raise ValueError(f"{name}= is for {users}, which this source is not. Leave it out.")


@functools.cache
def _import_formats() -> None:
    """Each registers itself, so that a new one needs no line elsewhere."""
    for module in pkgutil.walk_packages([os.path.dirname(__file__)], f"{__package__}."):
        importlib.import_module(module.name)
