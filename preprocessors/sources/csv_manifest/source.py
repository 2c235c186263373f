"""List the images, labels and other values in a CSV manifest.

Paths are relative, absolute or URIs. A name that fits exactly one file below the image folder is that file, even
without its suffix or folders. Further image columns and masks are paths too, and boxes and keypoints are JSON lists.
Columns are named in lower case, and one whose name is taken becomes "csv_image" and so on.
"""

import json
import os
from typing import Any

import numpy as np
import pyarrow as pa

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.sources.base import SourceOptions, register
from preprocessors.sources.csv_manifest.labels import to_labels, unlabelled
from preprocessors.sources.csv_manifest.table import CsvTable, header_key, read_table
from preprocessors.sources.csv_manifest.values import to_values
from preprocessors.sources.shared.collation import Rows
from preprocessors.sources.shared.listed_files import ListedFiles, to_path_array
from preprocessors.sources.shared.paths import find_files, parent_of, refuse_missing, tidy
from preprocessors.sources.shared.seek_indexes import IndexedFile
from preprocessors.sources.shared.walking import is_image_name
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.writing.rows import Row
from preprocessors.targets import Schema, specs_of


@register
class CsvManifest(ListedFiles):
    """Further `columns`, and the masks among `targets`, name files too. Other targets are JSON lists."""

    description = "a CSV manifest"
    suffixes = ".csv", ".tsv", ".txt"
    own_options = "path_header", "label_header", "image_folder"

    def __init__(self, path: str | os.PathLike[str], options: SourceOptions) -> None:
        rasters = [name for name, spec in specs_of(options.declared).items() if spec.is_raster]
        image, *more_files = *(options.columns or SourceOptions.columns), *rasters
        on_error = options.on_error
        classes, label_header, image_folder = options.classes, options.label_header, options.image_folder
        path_key, label_key = header_key(options.path_header or "path"), header_key(label_header or LABEL)
        root = parent_of(path) if image_folder is None else os.fspath(image_folder)

        def names_file(cell: str) -> bool:
            return is_image_name(cell) or ("://" not in cell and not find_files(root, [tidy(cell)])[1])

        table = read_table(path, path_key, label_key, names_file)
        file_columns = [label_key if name == LABEL else name for name in more_files]
        if absent := [
            key for key in (*file_columns, *([label_key] if label_header else [])) if key not in table.columns
        ]:
            raise ValueError(
                f"{table.name} has no header {absent[0]!r}, only {list(table.columns)}. Name one of those."
            )
        names, others = None, {}
        if label_key in file_columns:
            others[LABEL] = _files(table, label_key, root, on_error)[1]
            names = None if classes is None else list(classes)
        elif label_key in table.columns and not unlabelled(table, label_key, classes).all():
            labels, names = to_labels(table, label_key, classes, root)
            others[LABEL] = pa.array(labels)
        elif classes is not None:
            raise ValueError(
                f"classes= is given, but {table.name} has no labels under {label_key!r}. "
                f"Set label_header= to one of {list(table.columns)}, or leave classes= out."
            )

        listed, paths = _files(table, path_key, root, on_error)
        for key in table.columns:
            if key not in (path_key, label_key):
                name = key
                while name in (image, LABEL, "path", "row_id") or (name != key and name in table.columns):
                    name = f"csv_{name}"
                others[name] = _files(table, key, root, on_error)[1] if key in file_columns else to_values(table, key)
        super().__init__(path, options, root, paths, others)
        self.classes, self.names, self._more_files = names, listed, more_files
        self._as_json = set(Schema(options.declared, list(others)).columns) - {*more_files, *self._numbers}

    def row(self, number: int) -> Row:
        return {name: _from_json(name, v) if name in self._as_json else v for name, v in super().row(number).items()}

    def read(self, rows: np.ndarray) -> Rows:
        read = super().read(rows)
        for name in self.image_columns[1:]:
            read.images[name] = list(read.columns.pop(name))
        for name in self._as_json:
            read.columns[name] = [_from_json(name, cell) for cell in read.columns[name]]
        return read

    def _open(self, row: int, path: str) -> IndexedFile | str:
        try:  # Parsed now as well, so that a fault makes only this row bad.
            for name in self._as_json:
                _from_json(name, self.values[name][row].as_py())
        except BadImage as error:
            return str(error)
        return super()._open(row, path)


def _from_json(name: str, cell: Any) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    except (ValueError, RecursionError) as error:
        raise BadImage(f"The column {name!r} is not JSON ({error}). Write a list, such as [[1, 2, 3, 4]].") from error


def _files(table: CsvTable, column: str, root: str, on_error: str) -> tuple[pa.LargeStringArray, pa.LargeStringArray]:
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
