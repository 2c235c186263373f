"""Turn rows into cells on several threads, in order."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import xxhash
from PIL import Image

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.pipeline.rows.samples import FILES, NO_IMAGE
from preprocessors.storage.format.cells import EMPTY, Cell, to_cell
from preprocessors.storage.format.columns import ARRAY
from preprocessors.storage.options import PackOptions, SourceOptions
from preprocessors.storage.writing.pictures import changes_pixels, to_image_cell, unwrap
from preprocessors.storage.writing.target_cells import STATED_SIZE, to_target_cells
from preprocessors.storage.writing.tied_columns import refuse_left_behind
from preprocessors.targets import Schema

_ROWS_PER_TASK = 8  # enough to hide a task's cost behind small images, and few enough to hold large ones

Row = dict[str, Any]
NumberedRows = Iterator[tuple[int, Row | BadImage]]  # or why one is bad


class PackedRow(NamedTuple):
    number: int
    name: str  # for messages
    stamp: bytes  # changes when the source's row does
    cells: dict[str, Cell]
    error: Exception | None = None  # why it is a bad row
    made_png: bool = False  # whether its image became a PNG for want of a file to keep


def pack_rows(rows: NumberedRows, place: str, options: PackOptions, pool: Executor, ahead: int) -> Iterator[PackedRow]:
    def pack_some(some: list[tuple[int, Row | BadImage]]) -> list[PackedRow]:
        return [pack_row(number, row, place, options) for number, row in some]

    pending: deque[Future[list[PackedRow]]] = deque()
    while some := list(itertools.islice(rows, _ROWS_PER_TASK)):
        pending.append(pool.submit(pack_some, some))
        if len(pending) > ahead:
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()


def pack_row(number: int, row: Row | BadImage, place: str, options: PackOptions) -> PackedRow:
    """`place` follows "Row 3" in messages."""
    name, stamp = f"Row {number}{place}", stamp_of(row, options)
    if isinstance(row, BadImage):
        return PackedRow(number, name, stamp, {}, row)
    if all(row[field] is None for field in options.columns):
        return PackedRow(number, name, stamp, {}, BadImage(NO_IMAGE))
    schema = Schema(options.declared, row) if options.targets else None
    following, image = () if schema is None else schema.columns, options.columns[0]
    cells, headers = {}, {}
    for field, value in row.items():
        try:
            if field in options.columns:
                cells[field], headers[field] = to_image_cell(value, options)
            elif field != STATED_SIZE:
                cells[field] = EMPTY if field in following else to_cell(value)
        except BadImage as error:
            return PackedRow(number, f"{name}{_file_of(value)}, field {field!r}", stamp, {}, error)
        except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
            raise TypeError(f"{name}: field {field!r} cannot be packed: {error}.") from error
    if (header := headers[image]) is not None:
        plain = {field: row[field] for field in cells if field not in options.columns and field not in following}
        refuse_left_behind(plain, header, options, name)
    if schema is not None:
        try:
            cells |= to_target_cells(row, schema, header, options)
        except BadImage as error:
            return PackedRow(number, name + _file_of(row[image]), stamp, {}, error)
        except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
            raise TypeError(f"{name}: its targets cannot be packed: {error}.") from error
    for field, shape in options.shapes.items():
        if field not in following:
            cells[field] = _with_shape(cells[field], tuple(shape), f"{name}: field {field!r}")
    is_kept = header is None or (isinstance(row[image], FILES) and not changes_pixels(options, *header[:2]))
    is_png = cells[image].kind.encoding != ARRAY and not options.quality
    return PackedRow(number, name, stamp, cells, made_png=is_png and not is_kept)


def _file_of(image: Any) -> str:
    return f" ({files.shown(image)})" if isinstance(image, str | os.PathLike) else ""


def _with_shape(cell: Cell, shape: tuple[int | None, ...], name: str) -> Cell:
    if cell.value is None:
        return cell
    declared = cell.kind._replace(encoding=ARRAY, shape=shape)
    if declared.merge(cell.kind) != declared:
        raise TypeError(f"{name} is {cell.kind}, but shapes= asks for {declared}. Correct the row, or shapes=.")
    return cell._replace(kind=declared)


def stamp_of(row: Row | BadImage, options: SourceOptions) -> bytes:
    """Much cheaper than packing the row, and different whenever that would give something else."""
    stamp = xxhash.xxh3_64()
    for field, value in {} if isinstance(row, BadImage) else row.items():
        parts = _file_states(value) if field in options.columns or field in options.declared else _content(value)
        for part in (field, type(value), *parts):
            stamp.update(part if isinstance(part, bytes | memoryview) else ascii(part).encode())
    return stamp.digest()


def _file_states(value: Any) -> Iterable[Any]:
    """For a field in which text names a file."""
    value = unwrap(value.as_py() if isinstance(value, pa.Scalar) else value)
    if isinstance(value, list) and value and isinstance(value[0], str | os.PathLike):
        return [part for member in value for part in _file_states(member)]
    return _file_state(value) if isinstance(value, str | os.PathLike) else _content(value)


def _file_state(path: str | os.PathLike[str]) -> tuple[Any, ...]:
    try:
        if files.is_uri(os.fspath(path)):
            system, inner = files.locate(path)
            info = system.get_file_info(inner)
            return ((inner, info.size, info.mtime_ns),)
        status = os.stat(path)
        return ((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns),)
    except (OSError, ValueError):
        return (path,)


def _content(value: Any) -> list[Any]:
    if isinstance(value, Image.Image):
        return [(value.mode, value.size, value.getpalette(), value.info.get("transparency")), value.tobytes()]
    if isinstance(value, torch.Tensor):  # a tv_tensor, with its format and canvas
        return [vars(value), *_content(value.numpy())]
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biuf"
        return [(value.dtype.str, value.shape), np.ravel(value).view(np.uint8).data] if is_numeric else [value.tolist()]
    if isinstance(value, pa.Scalar):
        return [value.type, value.as_py()]
    if isinstance(value, list | tuple | dict):  # An array within would be abbreviated by repr.
        items = value.items() if isinstance(value, dict) else value
        return [len(value), *(part for item in items for part in _content(item))]
    return [bytes(value) if isinstance(value, bytearray | memoryview) else value]
