"""Any local source as rows for the shard writer."""

import json
import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pyarrow as pa

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.storage.folders import Listing, image_column, list_folder
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.importers import BETON, COCO, CSV, coco, format_of
from preprocessors.storage.importers.beton import Beton
from preprocessors.storage.importers.csv_manifest import list_manifest
from preprocessors.storage.options import PackOptions, SourceOptions
from preprocessors.storage.writing.datasets import Input, Row, from_dataset, with_classes
from preprocessors.targets import Schema, specs_of


def to_input(source: Any, reading: SourceOptions, options: PackOptions) -> tuple[Input, PackOptions]:
    """The rows, and `options` with whatever the source itself says about its columns."""
    is_path = isinstance(source, str | os.PathLike)
    found = format_of(source) if is_path else None
    reading.refuse_unused(found)
    if found == BETON:
        return _from_beton(source, reading, options)
    if found == COCO:
        return coco.from_file(source, reading, options)
    if found == CSV:
        image, *others = *options.columns, *(n for n, spec in specs_of(options.declared).items() if spec.is_raster)
        listing = list_manifest(source, reading, image_column([image]), others, options.on_error)
        lists = Schema(options.declared, [*listing.others, LABEL]).columns
        return _from_listing(listing, image, set(lists) - set(others)), options
    if is_path:
        image = image_column(options.columns)
        return _from_listing(list_folder(source, reading.classes), image), options
    return coco.from_torchvision(source, reading, options) or from_dataset(source, reading.classes, options)


def _from_listing(listing: Listing, image: str, as_json: Collection[str] = ()) -> Input:
    names = listing.relative_paths()

    def row(i: int) -> Row:
        label = {} if listing.labels is None else {LABEL: listing.labels.item(i)}
        others = {name: _value(values[i]) for name, values in listing.others.items()}
        others |= {name: from_json(name, cell) for name, cell in others.items() if name in as_json}
        return {image: listing.paths[i].as_py(), **label, "path": names[i], **others}

    return Input(len(listing), row, listing.classes)


def _value(cell: pa.Scalar) -> Any:
    return cell.values.to_numpy() if isinstance(cell, pa.FixedSizeListScalar) else cell.as_py()


def from_json(name: str, cell: Any) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    except (ValueError, RecursionError) as error:
        raise BadImage(f"The column {name!r} is not JSON ({error}). Write a list, such as [[1, 2, 3, 4]].") from error


def _from_beton(
    path: str | os.PathLike[str], reading: SourceOptions, options: PackOptions
) -> tuple[Input, PackOptions]:
    beton = Beton(path)
    # The file says which fields are images. `columns` can add those that hold image files as plain bytes.
    unasked = options.columns == PackOptions.columns and beton.images
    columns = dict.fromkeys([*beton.images, *(() if unasked else options.columns)])
    rows = Input(len(beton), beton.row, place=f" of {files.shown(path)}")
    images = [name for name in columns if name not in options.declared]
    return with_classes(rows, reading.classes), replace(options, columns=images)
