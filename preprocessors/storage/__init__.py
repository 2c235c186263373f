"""Datasets on disk: folders of images, and the packed format."""

from preprocessors.storage.folders import Listing, list_folder
from preprocessors.storage.inspection import describe, verify
from preprocessors.storage.manifest import DatasetError
from preprocessors.storage.opening import open_source
from preprocessors.storage.options import PackOptions
from preprocessors.storage.packing import pack
from preprocessors.storage.source import Rows, Source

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
