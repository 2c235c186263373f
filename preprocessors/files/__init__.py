"""Read files by local path, by URI, or within a caller's file system."""

from preprocessors.files.reading import (
    MAX_FILE_BYTES,
    RangeReader,
    Unread,
    expect_folder,
    read_file,
    read_start,
    reading_from,
)
from preprocessors.files.retries import retrying
from preprocessors.files.stores import FileSystem, absolute, beside, is_object_store, locate, mount, root_of
from preprocessors.files.uris import is_uri, is_web, join_uri, public, shown

__all__ = [
    "MAX_FILE_BYTES",
    "FileSystem",
    "RangeReader",
    "Unread",
    "absolute",
    "beside",
    "expect_folder",
    "is_object_store",
    "is_uri",
    "is_web",
    "join_uri",
    "locate",
    "mount",
    "public",
    "read_file",
    "read_start",
    "reading_from",
    "retrying",
    "root_of",
    "shown",
]
