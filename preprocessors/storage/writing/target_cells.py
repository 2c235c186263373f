"""Turn a row's targets into what a shard stores: checked, upright, and shrunk with their image."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from preprocessors import codecs
from preprocessors.codecs.masks import encode_mask
from preprocessors.codecs.orientation import upright_sizes
from preprocessors.errors import BadImage
from preprocessors.files import read_file
from preprocessors.ops.scaling import scale_between
from preprocessors.storage.format.cells import Cell, to_cell
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.pictures import shrunk_size, to_image_cell, to_png, unwrap
from preprocessors.targets import Sample, Schema
from preprocessors.targets.base import Size
from preprocessors.targets.cells import from_lists
from preprocessors.targets.rasters import NOT_TO_SHRINK
from preprocessors.targets.sample import in_column
from preprocessors.targets.specs import LABELS, TargetSpec
from preprocessors.targets.upright import stand_upright

STATED_SIZE = "tvprep.size"  # in a row: the height and width that its annotations give for the image
AREA = "area"


class Drawing(ABC):
    """A mask that is drawn only when its row is prepared. Its repr says all that it depends on."""

    @abstractmethod
    def draw(self, size: Size, decoding: codecs.Decoding) -> np.ndarray: ...


def to_target_cells(
    row: Mapping[str, Any], schema: Schema, header: codecs.Header | None, options: PackOptions
) -> dict[str, Cell]:
    """Cells for `schema.columns`. `header` is the image's as it came. Raises BadImage for a bad row."""
    if header is None:
        raise BadImage("It has targets and no image. Remove the row.")
    stated, decoding = row.get(STATED_SIZE), options.decoding
    stand_upright(Sample(None, None, {}), header, options.exif, stated)  # Nothing is drawn at a size that is wrong.
    given = {}
    for name in schema.columns:
        with in_column(name):
            given[name] = _opened(row[name], stated, decoding, schema.specs.get(name, LABELS))
    sample = schema.read(given, None, header[:2], decoding)
    stand_upright(sample, header, options.exif, stated)
    size, new_size = sample.size, shrunk_size(sample.size, options)
    if new_size != size:
        sample.resize(new_size)
        if AREA in schema.labels and isinstance(areas := sample.targets[AREA].value(size), torch.Tensor):
            sample.assign({AREA: _scaled(areas, new_size[0] * new_size[1] / (size[0] * size[1]))})
    untouched = new_size == size and (header.orientation == 1 or not decoding.exif)

    cells = {}
    for name, value in sample.results().items():
        spec = schema.specs.get(name, LABELS)
        with in_column(name):
            if spec.colour:
                cells[name] = _image_cell(given[name], size, options)
            elif not isinstance(value, torch.Tensor):  # names, or a note
                cells[name] = to_cell(value)
            elif not spec.is_raster:
                cells[name] = _entries_cell(spec.stored(value))
            elif isinstance(stored := spec.stored(value), np.ndarray) and isinstance(given[name], bytes):
                cells[name] = to_cell(given[name] if untouched else _file(stored))  # a file stays a file
            else:
                cells[name] = to_cell(stored)
    return cells


def _opened(value: Any, stated: Any, decoding: codecs.Decoding, spec: TargetSpec) -> Any:
    if isinstance(value, Drawing):
        return value.draw(stated, decoding)
    if isinstance(value, pa.Scalar):
        value = from_lists(value.as_py(), spec.list_dtype(value.type))
    if not spec.is_raster:
        return value
    value = unwrap(value)
    if isinstance(value, str | os.PathLike):
        return read_file(value)
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _scaled(values: torch.Tensor, factor: float) -> torch.Tensor:
    scaled = values.double() * factor
    return (scaled if values.is_floating_point() else scaled.round()).to(values.dtype)


def _file(planes: np.ndarray) -> bytes:
    """A lossless file of CHW values."""
    fits_png = (planes.dtype == np.uint8 and len(planes) <= 4) or (planes.dtype == np.uint16 and len(planes) == 1)
    return to_png(planes, "CHW") if fits_png else encode_mask(planes)


def _image_cell(image: Any, size: Size, options: PackOptions) -> Cell:
    cell, header = to_image_cell(image.numpy(force=True) if isinstance(image, torch.Tensor) else image, options)
    own = None if header is None else tuple(upright_sizes(np.array([header]), options.decoding)[0].tolist())
    if own and own != size and scale_between(own, size):
        if shrunk_size(own, options) != own:
            raise BadImage(NOT_TO_SHRINK)
    elif own != size:
        raise BadImage(f"its size is {own}, and the image's is {size}. Make them agree.")
    return cell


def _entries_cell(entries: np.ndarray | None) -> Cell:
    """Coordinates, or a value for each box or point. Their number may differ from row to row."""
    cell = to_cell(entries)
    return cell._replace(kind=cell.kind._replace(shape=(None, *cell.kind.shape[1:]))) if cell.kind.shape else cell
