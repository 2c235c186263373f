"""Open a packed dataset, a folder of images or a CSV manifest for a loader."""

import os
from collections.abc import Collection, Sequence

from preprocessors import files
from preprocessors.codecs import Decoding
from preprocessors.storage.folders import image_column, list_folder
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.manifest import MANIFEST, refuse_unfinished
from preprocessors.storage.importers import CSV, format_of
from preprocessors.storage.importers.csv_manifest import list_manifest
from preprocessors.storage.options import SourceOptions
from preprocessors.storage.reading.folder_source import FolderSource
from preprocessors.storage.reading.packed_source import PackedSource
from preprocessors.storage.reading.source import Source


def open_source(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] = ("image",),
    classes: Sequence[str] | None = None,
    decoding: Decoding = Decoding(),  # noqa: B008  (immutable)
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int = 16 << 30,
    index_bytes: int = 1 << 30,
    path_header: str | None = None,
    label_header: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
    file_columns: Collection[str] = (),
    on_error: str = "raise",
    filesystem: files.FileSystem = None,
) -> Source:
    """The rows at `path`, a local path or a URI.

    Args:
        columns: The columns to read as images. Other image columns come as bytes or tensors.
        classes: Class names, in the order of the numbers that labels are to have.
        decoding: Its `max_pixels` makes larger images bad rows.
        cache_dir, cache_bytes: Where copies of remote shards are kept, and in how much space.
        index_bytes: The memory for the headers and seek indexes of a folder's files.
        path_header, label_header, image_folder: For a CSV manifest; see `SourceOptions`.
        file_columns: A manifest's other columns of files, such as masks. They come as whole paths.
        on_error: With "skip", a manifest's missing files become bad rows, and do not stop it from opening.
        filesystem: One of pyarrow's or fsspec's, which holds the paths.
    """
    path, image_folder = files.mount(path, filesystem), image_folder and files.mount(image_folder, filesystem)
    columns = [columns] if isinstance(columns, str) else list(columns)
    reading, found = SourceOptions(classes, path_header, label_header, image_folder), format_of(path)
    reading.refuse_unused(found)
    if found == CSV:
        image = image_column(columns)
        return FolderSource(list_manifest(path, reading, image, file_columns, on_error), image, decoding, index_bytes)
    if found is not None:
        raise ValueError(f"{files.shown(path)} is {found}. Pack it with pack() or `tvprep pack`, and open the result.")
    directory = Directory(path)
    if directory.has(MANIFEST):
        return PackedSource(path, columns, classes, decoding, cache_dir, cache_bytes)
    try:
        listing = list_folder(path, classes)
    except FileNotFoundError:
        refuse_unfinished(directory)
        raise
    return FolderSource(listing, image_column(columns), decoding, index_bytes)
