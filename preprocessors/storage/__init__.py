"""Datasets on disk: folders of images, and the packed format."""

from preprocessors.storage.folders import Listing, list_folder
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.options import PackOptions
from preprocessors.storage.reading.inspection import describe, verify
from preprocessors.storage.reading.opening import open_source
from preprocessors.storage.reading.source import Rows, Source
from preprocessors.storage.writing.packing import pack

__all__ = [
    "DatasetError",
    "Listing",
    "PackOptions",
    "Rows",
    "Source",
    "describe",
    "list_folder",
    "open_source",
    "pack",
    "verify",
]
