"""List the images, labels and other values in a CSV manifest."""

import os
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from preprocessors import files
from preprocessors.storage.folders import Listing, is_image_name, to_path_array
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.importers.csv_labels import to_labels, unlabelled
from preprocessors.storage.importers.csv_table import Table, header_key, read_table
from preprocessors.storage.importers.csv_values import to_values
from preprocessors.storage.importers.listed_files import absolute, find_files, parent_of, refuse_missing, tidy
from preprocessors.storage.options import SourceOptions


def list_manifest(
    path: str | os.PathLike[str],
    reading: SourceOptions,
    image_column: str,
    file_columns: Collection[str],
    on_error: str,
) -> Listing:
    """The rows of the manifest at `path`. The cells of `file_columns` are paths too, such as those of masks."""
    classes, label_header, image_folder = reading.classes, reading.label_header, reading.image_folder
    path_key, label_key = header_key(reading.path_header or "path"), header_key(label_header or LABEL)
    root = parent_of(path) if image_folder is None else absolute(image_folder)

    def names_file(cell: str) -> bool:
        return is_image_name(cell) or ("://" not in cell and not find_files(root, [tidy(cell)])[1])

    table = read_table(path, path_key, label_key, names_file)
    file_columns = [label_key if name == LABEL else name for name in file_columns]
    if absent := [key for key in (*file_columns, *([label_key] if label_header else [])) if key not in table.columns]:
        raise ValueError(f"{table.name} has no header {absent[0]!r}, only {list(table.columns)}. Name one of those.")
    labels, names, others = None, None, {}
    if label_key in file_columns:
        others[LABEL] = _files(table, label_key, root, on_error)[1]
        names = None if classes is None else list(classes)
    elif label_key in table.columns and not unlabelled(table, label_key, classes).all():
        values, names = to_labels(table, label_key, classes, root)
        if isinstance(values, np.ndarray):
            labels = values
        else:
            others[LABEL] = values
    elif classes is not None:
        raise ValueError(
            f"classes= is given, but {table.name} has no labels under {label_key!r}. "
            f"Set label_header= to one of {list(table.columns)}, or leave classes= out."
        )

    listed, paths = _files(table, path_key, root, on_error)
    for key in table.columns:
        if key not in (path_key, label_key):
            name = key
            while name in (image_column, LABEL, "path", "row_id") or (name != key and name in table.columns):
                name = f"csv_{name}"
            others[name] = _files(table, key, root, on_error)[1] if key in file_columns else to_values(table, key)
    return Listing(paths, labels, names, root, listed, others)


def _files(table: Table, column: str, root: str, on_error: str) -> tuple[pa.LargeStringArray, pa.LargeStringArray]:
    """The names as listed, and their paths."""
    names = [tidy(name) for name in table.columns[column].to_pylist()]
    paths, missing = find_files(root, names)
    refuse_missing(
        missing,
        len(names),
        lambda row: f"{files.shown(names[row])!r} (line {table.lines[row]})",
        table.name,
        f"Paths start from {files.shown(root)}. Restore the files, correct those lines, or set image_folder=.",
        on_error,
    )
    return pa.array(map(files.shown, names), pa.large_string()), to_path_array(paths)
