"""Turn single rows into the columns of one read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils._pytree import tree_map_only

from preprocessors.codecs.masks import encode_mask
from preprocessors.codecs.unread_images import file_of
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded, Pixels
from preprocessors.pipeline.rows.samples import FILES
from preprocessors.sources.shared.checking import RowChecker
from preprocessors.sources.shared.seek_indexes import IndexedFile, SeekIndexCache, to_encoded
from preprocessors.storage.options import PackOptions, SourceOptions
from preprocessors.storage.writing.rows import NumberedRows, Row
from preprocessors.storage.writing.target_cells import STATED_SIZE, Drawing, to_target_cells
from preprocessors.targets import Declaration, Schema
from preprocessors.targets.batches import rewrapped
from preprocessors.targets.sample import in_column


@dataclass(slots=True)
class Rows:
    """The good rows of one read, and why the others were left out."""

    # Encoded and Pixels may be read-only views of a mapped file, which they keep mapped. A list or a tensor has a cell
    # for each row, as Pipeline takes them.
    images: dict[str, Encoded | Pixels | torch.Tensor | list[Any]]
    columns: dict[str, torch.Tensor | list[Any]]  # copies, which belong to the caller
    kept: np.ndarray  # int64: for each row in `images` and `columns`, its position among those asked for
    bad: list[BadRow]
    cells: Mapping[str, list[Any]] | None = None  # `columns` as the source gave them, where it gave single rows


def collate_rows(
    rows: NumberedRows, checker: RowChecker, own_targets: Mapping[str, Declaration], seek_indexes: SeekIndexCache
) -> Rows:
    """`rows` have passed the `checker`."""
    options, good, bad = checker.options, {}, []
    for position, (number, row) in enumerate(rows):
        try:
            if isinstance(row, BadImage):
                raise row
            for name in options.columns:
                if (file := _file_in(row[name], options)) is not None:
                    row[name] = seek_indexes.open((name, number), file)
            good[position] = _upright(row, own_targets, options) if own_targets else row
        except BadImage as error:
            bad.append(BadRow(position, str(error)))
    cells = {name: [row[name] for row in good.values()] for name in checker.names}
    images: dict[str, Any] = {name: _images(cells.pop(name, [])) for name in options.columns}
    following = Schema(options.declared, checker.names).columns if options.declared and checker.names else ()
    ragged = {name for name, shape in options.shapes.items() if None in shape}
    columns = {name: own if name in following else _column(own, name in ragged) for name, own in cells.items()}
    return Rows(images, columns, np.fromiter(good, np.int64, len(good)), bad, cells)


def detached(row: Row, options: SourceOptions | None) -> Row:
    """One that stays as it is when the source reuses its buffer or closes its file. With `options`, it decodes less."""
    files = {name: _file_in(row[name], options) for name in options.columns} if options else {}
    row = row | {name: file for name, file in files.items() if file is not None}
    return tree_map_only((torch.Tensor, np.ndarray, Image.Image, bytearray, memoryview), _copied, row)


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return bytes(value) if isinstance(value, memoryview) else value.copy()


def cells_of(column: Any) -> Sequence[Any]:
    """A column of `Rows` or of a batch, row by row."""
    if not isinstance(column, torch.Tensor):
        return [cell.as_py() if isinstance(cell, pa.Scalar) else cell for cell in column]
    if column.ndim == 1:
        return column.tolist()
    return [rewrapped(row, column) for row in column.as_subclass(torch.Tensor).unbind()]


def _file_in(cell: Any, options: SourceOptions) -> Any:
    """A PIL image that is not loaded yet counts as its file, unless the reader's mode would change its bands."""
    if not isinstance(cell, Image.Image):
        return cell if isinstance(cell, FILES) else None
    mode = options.decoding.mode
    is_alike = cell.mode == mode or (mode == "RGB" and cell.mode in ("L", "P", "CMYK"))
    return file_of(cell, options.decoding) if is_alike else None


def _upright(row: Row, targets: Mapping[str, Declaration], options: SourceOptions) -> Row:
    """Where the frame of its targets is in question, it is settled as for a pack."""
    image = row[options.columns[0]]
    if not isinstance(image, IndexedFile) or (image.header.orientation == 1 and STATED_SIZE not in row):
        return row
    if image.header.orientation == 1 and row[STATED_SIZE] == image.header[:2]:  # It is not in question.
        return row | {name: _drawn(name, row, options) for name in targets if isinstance(row[name], Drawing)}
    as_packed = PackOptions(mode=options.mode, exif=options.exif, max_pixels=options.max_pixels, layout=options.layout)
    for name, cell in to_target_cells(row, Schema(targets, row), image.header, as_packed).items():
        if isinstance(cell.value, tuple):  # an image file, with its index and header
            row[name] = cell.value[0]
        elif cell.value is not None:
            row[name] = cell.value.as_py() if isinstance(cell.value, pa.Scalar) else cell.value
    return row


def _drawn(name: str, row: Row, options: SourceOptions) -> bytes:
    """As run lengths, since a batch of instance masks would take hundreds of megabytes."""
    with in_column(name):
        return encode_mask(row[name].draw(row[STATED_SIZE], options.decoding))


def _images(cells: list[Any]) -> Encoded | Pixels | list[Any]:
    if all(isinstance(cell, IndexedFile) for cell in cells):
        return to_encoded(cells)
    return [cell.data if isinstance(cell, IndexedFile) else cell for cell in cells]


def _column(cells: list[Any], is_ragged: bool) -> torch.Tensor | list[Any]:
    """One tensor for numbers, and for arrays that are alike."""
    cells = list(map(_plain, cells))
    if cells and all(isinstance(cell, int | float | np.number | np.bool_) for cell in cells):
        return torch.from_numpy(np.array(cells))
    forms = {(cell.shape, cell.dtype) if isinstance(cell, torch.Tensor) else None for cell in cells}
    return torch.stack(cells) if len(forms) == 1 and None not in forms and not is_ragged else cells


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf":
        return torch.from_numpy(cell.astype(cell.dtype.newbyteorder("="), order="C"))
    if isinstance(cell, pa.Scalar):
        return cell.as_py()
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell
