"""Turn a row's targets into what a shard stores: checked, upright, and shrunk with their image."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as F

from preprocessors import codecs
from preprocessors.codecs.masks import encode_mask
from preprocessors.codecs.orientation import upright_sizes
from preprocessors.errors import BadImage
from preprocessors.files import read_file
from preprocessors.storage.format.cells import EMPTY, Cell, to_cell
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.pictures import shrunk_size, to_image_cell, to_png, unwrap
from preprocessors.targets import Boxes, ExtraImage, KeyPoints, Mask, Sample, Schema
from preprocessors.targets.base import Size
from preprocessors.targets.sample import in_column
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
            given[name] = _opened(row[name], stated, decoding, _is_raster(schema.targets.get(name)))
    sample = schema.read(given, None, header[:2], decoding)
    stand_upright(sample, header, options.exif, stated)
    size, new_size = sample.size, shrunk_size(sample.size, options)
    if new_size != size:
        _shrink(sample, schema, new_size)
    untouched = new_size == size and (header.orientation == 1 or not decoding.exif)

    cells = {}
    for name, value in sample.results().items():
        declared = schema.targets.get(name)
        with in_column(name):
            if isinstance(declared, Mask):
                cells[name] = to_cell(encode_mask(_planes(value)))
            elif isinstance(declared, ExtraImage) and declared.colour:
                cells[name] = _twin_cell(given[name], size, options)
            elif isinstance(declared, ExtraImage) and isinstance(given[name], bytes):
                cells[name] = to_cell(given[name] if untouched else _file(_planes(value)))
            elif isinstance(declared, ExtraImage):
                cells[name] = to_cell(_planes(value))
            elif name in schema.notes:
                cells[name] = to_cell(value)
            else:
                cells[name] = _entries_cell(value, declared)
    return cells


def _is_raster(declared: Any) -> bool:
    return isinstance(declared, Mask | ExtraImage)


def _opened(value: Any, stated: Any, decoding: codecs.Decoding, is_raster: bool) -> Any:
    if isinstance(value, Drawing):
        return value.draw(stated, decoding)
    if isinstance(value, pa.Scalar):
        value = _from_arrow(value)
    if not is_raster:
        return value
    value = unwrap(value)
    if isinstance(value, str | os.PathLike):
        return read_file(value)
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _from_arrow(scalar: pa.Scalar) -> Any:
    """Lists of numbers keep their type."""
    kind, value = scalar.type, scalar.as_py()
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if isinstance(value, list) and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        try:
            return np.array(value, kind.to_pandas_dtype()) if None not in value else value
        except (TypeError, ValueError):  # ragged, or with nulls within: the target says what is wrong
            return value
    return value


def _shrink(sample: Sample, schema: Schema, new_size: Size) -> None:
    values, size = sample.values(), sample.size
    shrunk = {
        name: _resized(values[name], declared, list(new_size))
        for name, declared in schema.targets.items()
        if not getattr(declared, "colour", False)
    }
    if AREA in schema.labels and isinstance(values[AREA], torch.Tensor):
        shrunk[AREA] = _scaled(values[AREA], new_size[0] * new_size[1] / (size[0] * size[1]))
    sample.size = new_size
    sample.assign(shrunk)


def _scaled(values: torch.Tensor, factor: float) -> torch.Tensor:
    scaled = values.double() * factor
    return (scaled if values.is_floating_point() else scaled.round()).to(values.dtype)


def _resized(value: Any, declared: Any, size: list[int]) -> Any:
    if not _is_raster(declared):
        return F.resize(tv_tensors.wrap(value.float(), like=value), size)
    planes = _planes(value)
    if isinstance(declared, ExtraImage) and declared.interpolation != "nearest":
        smooth = F.resize(torch.from_numpy(planes.astype(np.float64)), size, InterpolationMode.BILINEAR).numpy()
        return (smooth if planes.dtype.kind == "f" else smooth.round()).astype(planes.dtype)
    # The pixel under each new pixel's centre. Picking by index keeps ids of any type and size exact.
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(planes.shape[-2:], size, strict=True)
    )
    return planes.take(rows, -2).take(columns, -1)


def _planes(value: torch.Tensor) -> np.ndarray:
    if value.ndim > 3:
        raise BadImage(f"its shape is {tuple(value.shape)}. It must be H×W or N×H×W. Reshape it.")
    return value.numpy(force=True)


def _file(planes: np.ndarray) -> bytes:
    """A lossless file of CHW values."""
    fits_png = (planes.dtype == np.uint8 and len(planes) <= 4) or (planes.dtype == np.uint16 and len(planes) == 1)
    return to_png(planes, "CHW") if fits_png else encode_mask(planes)


def _twin_cell(image: Any, size: Size, options: PackOptions) -> Cell:
    cell, header = to_image_cell(image.numpy(force=True) if isinstance(image, torch.Tensor) else image, options)
    own = None if header is None else tuple(upright_sizes(np.array([header]), options.decoding)[0].tolist())
    if own != size:
        raise BadImage(f"its size is {own}, and the image's is {size}. Make them agree.")
    return cell


def _entries_cell(value: Any, declared: Any) -> Cell:
    """Coordinates, or a value for each box or point. Their number may differ from row to row."""
    if not isinstance(value, torch.Tensor):
        return to_cell(value)
    entries = value.numpy(force=True)
    # `[]`, `np.array([])` and `torch.tensor([])` say nothing about the type or shape of other rows.
    if entries.shape == ((0, 2) if isinstance(declared, KeyPoints) else (0,)):
        return EMPTY
    cell = to_cell(entries.astype(np.float32) if isinstance(declared, Boxes | KeyPoints) else entries)
    return cell._replace(kind=cell.kind._replace(shape=(None, *entries.shape[1:]))) if entries.ndim else cell
