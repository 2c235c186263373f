"""Turn an image in any form into what a shard stores."""

import contextlib
import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.files import read_file
from preprocessors.pipeline.rows.samples import as_chw
from preprocessors.storage.format.cells import EMPTY, Cell, to_cell
from preprocessors.storage.format.columns import ARRAY, IMAGE_FILE, CellType
from preprocessors.storage.options import PackOptions

_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"}
_PICTURE_BANDS = {torch.uint8: (1, 3, 4), torch.uint16: (1,)}


def image_kind(options: PackOptions) -> CellType:
    """The kind of an image column in which no row holds an image."""
    return CellType(ARRAY, pa.uint8(), (None, None, options.decoding.channels)) if options.raw else IMAGE_FILE


def unwrap(image: Any) -> Any:
    """The bytes or path within a Hugging Face `{bytes, path}` struct, or else `image` itself."""
    if isinstance(image, Mapping) and image.keys() & {"bytes", "path"}:
        return image.get("path") if image.get("bytes") is None else image["bytes"]
    return image


def to_image_cell(image: Any, options: PackOptions) -> tuple[Cell, codecs.Header | None]:
    """The cell, and the header of the image as it came.

    Raises BadImage for a damaged image, and TypeError for something that is no image.
    """
    if image is None:
        return EMPTY, None
    if isinstance(image, str | os.PathLike):
        image = read_file(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return _from_file(bytes(image), options)
    if isinstance(image, Image.Image) and image.mode in ("F", "I"):  # which have no fixed range
        image = np.asarray(image)
    if isinstance(image, np.ndarray):
        planes = _channels_first(image, options.layout)
        if planes.ndim > 3 or len(planes) not in _PICTURE_BANDS.get(planes.dtype, ()):
            return _from_array(planes, options)
        image = to_pillow(image, options.layout)
    if not isinstance(image, Image.Image):
        raise TypeError(f"a {type(image).__name__} is not a path, bytes, a PIL image, an array or a tensor")
    if not image.height or not image.width:
        raise BadImage("The image has no pixels. Remove the row.")
    if image.mode in ("I;16L", "I;16N"):  # `convert` would clip them at 255
        image = Image.fromarray(np.asarray(image))
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if image.mode == options.decoding.mode and changes_pixels(options, image.height, image.width):
        return _from_pixels(image, options), codecs.Header(image.height, image.width, 1)
    return _from_file(encode_png(image), options, check=False)  # which converts modes exactly as a later read would


def own_mode(image: Any, layout: str | None) -> str:
    """The mode in which a DataLoader would give it. Files have none of their own, and are read as RGB."""
    if isinstance(image, np.ndarray):
        with contextlib.suppress(TypeError, ValueError):  # which `to_image_cell` reports
            image = to_pillow(image, layout)
    mode = image.mode if isinstance(image, Image.Image) else "RGB"
    return "L" if mode in ("1", "L") or mode.startswith("I;16") else "RGBA" if mode == "RGBA" else "RGB"


def shrunk_size(size: tuple[int, int], options: PackOptions) -> tuple[int, int]:
    if options.max_side is None or max(size) <= options.max_side:
        return size
    scale = options.max_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def to_png(array: np.ndarray, layout: str) -> bytes:
    return encode_png(to_pillow(array, layout))


def changes_pixels(options: PackOptions, height: int, width: int) -> bool:
    return shrunk_size((height, width), options) != (height, width) or options.raw or options.quality is not None


def _from_file(data: bytes, options: PackOptions, check: bool = True) -> tuple[Cell, codecs.Header]:
    header = codecs.read_header(data, options.decoding)
    # A kept file would be turned by its tag when read, unlike its targets or the shrunk ones around it.
    must_lose_tag = (options.max_side or options.targets) and not options.decoding.exif and header.orientation != 1
    if must_lose_tag or changes_pixels(options, header.height, header.width):
        if not options.raw and options.quality is None and codecs.is_wide(data, options.decoding):
            return _from_16_bits(codecs.decode_wide(data, options.decoding), options), header
        return _from_pixels(codecs.decode(data, options.decoding), options), header
    index = codecs.build_index(data)
    if index is None and check:
        codecs.decode(data, options.decoding)  # Only indexing or decoding shows whether a file is whole.
    return _file_cell(data, index, header), header


def _from_pixels(image: np.ndarray | Image.Image, options: PackOptions) -> Cell:
    size = (image.shape[0], image.shape[1]) if isinstance(image, np.ndarray) else (image.height, image.width)
    height, width = shrunk_size(size, options)
    if (height, width) != size:
        image = to_pillow(image, "HWC") if isinstance(image, np.ndarray) else image
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image).reshape(height, width, -1)
    if options.raw:
        return to_cell(pixels)
    data = to_png(pixels, "HWC") if options.quality is None else codecs.encode_jpeg(pixels, options.quality)
    return _file_cell(data, codecs.build_index(data), codecs.Header(height, width, 1))


def _channels_first(array: np.ndarray, layout: str | None) -> torch.Tensor:
    if array.ndim not in (2, 3, 4) or array.dtype.kind not in "biuf":
        raise TypeError(f"an image or a clip is 2 to 4 axes of numbers, not {array.dtype} {array.shape}")
    return as_chw(array, layout)


def _from_array(planes: torch.Tensor, options: PackOptions) -> tuple[Cell, codecs.Header]:
    """What no picture file holds: other numbers of bands, other dtypes, and clips. It is stored with channels last."""
    if options.quality is not None:
        raise TypeError(f"quality= makes JPEGs, which cannot hold {planes.dtype} {tuple(planes.shape)}; leave it out")
    if not planes.numel():
        raise BadImage("The image has no pixels. Remove the row.")
    size = planes.shape[-2], planes.shape[-1]
    if (new_size := shrunk_size(size, options)) != size:
        smooth = F.resize(planes.double(), list(new_size))
        planes = (smooth if planes.is_floating_point() else smooth.round()).to(planes.dtype)
    return to_cell(planes.movedim(-3, -1).numpy()), codecs.Header(*size, 1)


def _from_16_bits(pixels: np.ndarray, options: PackOptions) -> Cell:
    """uint16 pixels, which Pillow resizes only as planes of floats. Colours are weighed by alpha, as for 8 bits."""
    height, width = shrunk_size((pixels.shape[0], pixels.shape[1]), options)

    def resized(plane: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(plane.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))

    planes = np.moveaxis(pixels, 2, 0)
    if len(planes) == 4:
        alpha = resized(planes[3])
        shrunk = [*(resized(plane * np.float32(planes[3])) / np.maximum(alpha, 1e-9) for plane in planes[:3]), alpha]
    else:
        shrunk = [resized(plane) for plane in planes]
    data = codecs.encode_16_bit_png(np.dstack(shrunk).round().astype(np.uint16))
    return _file_cell(data, None, codecs.Header(height, width, 1))


def _file_cell(data: bytes, index: bytes | None, header: codecs.Header) -> Cell:
    return Cell(IMAGE_FILE, (data, index or b"", header), len(data) + len(index or b"") + 40)


def to_pillow(array: np.ndarray, layout: str | None) -> Image.Image:
    if array.ndim not in (2, 3):
        raise TypeError(f"an image array has 2 or 3 axes, not the shape {array.shape}")
    hwc = as_chw(array, layout).permute(1, 2, 0).numpy()
    if hwc.dtype != np.uint8 and (hwc.dtype != np.uint16 or hwc.shape[2] != 1):
        raise TypeError(f"a picture is uint8, or grey uint16, not {array.dtype} {array.shape}")
    return Image.fromarray(np.ascontiguousarray(hwc[..., 0] if hwc.shape[2] == 1 else hwc))


def encode_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)  # Higher levels are much slower, and save little on photos.
    return file.getvalue()
