"""Readers for the files in which other tools describe or hold a dataset."""

import os

from pyarrow.fs import FileType

from preprocessors import files

CSV, COCO, BETON = "a CSV manifest", "a COCO file", "an FFCV file"
_BY_EXTENSION = {"csv": CSV, "tsv": CSV, "txt": CSV, "json": COCO, "beton": BETON}


def format_of(path: str | os.PathLike[str]) -> str | None:
    """Which of them `path` is, by its extension. None for a folder, whatever its name."""
    system, inner = files.locate(path)
    found = _BY_EXTENSION.get(os.path.splitext(inner)[1][1:].lower())
    if found is None or (kind := system.get_file_info(inner).type) == FileType.Directory:
        return None
    if kind == FileType.NotFound:
        raise FileNotFoundError(f"The file {files.shown(path)} does not exist. Check the path.")
    return found
