"""Refuse to shrink or turn an image while a column that belongs to its pixels would stay as it is."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from preprocessors import codecs
from preprocessors.codecs.masks import mask_shape
from preprocessors.errors import BadImage
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.pictures import changes_pixels, shrunk_size

_COORDINATES = 2, 3, 4  # to a point or a box


def refuse_left_behind(plain: Mapping[str, Any], header: codecs.Header, options: PackOptions, row: str) -> None:
    """`plain` are the row's undeclared values, and `header` is its image's as it came."""
    size = header.height, header.width
    is_turned = header.orientation != 1 and options.decoding.exif and changes_pixels(options, *size)
    if options.targets == {} or not (is_turned or shrunk_size(size, options) != size):
        return
    for name, value in plain.items():
        for shape in () if name in (options.targets or ()) else _shapes_in(value, options.decoding):
            if sorted(size) in (sorted(shape[:2]), sorted(shape[-2:])):
                cause, example = "has the size of the image", "Mask()"
            elif options.targets is None and len(shape) > 1 and shape[-1] in _COORDINATES:
                cause, example = f"has the shape {shape}, as boxes or points do", "Boxes('XYXY')"
            else:
                continue
            raise ValueError(
                f"{row}: field {name!r} {cause}, and would stay as it is while the image is "
                f"{'turned' if is_turned else 'shrunk'}. Declare it, as in targets={{{name!r}: {example}}}, "
                f"or pass targets={{}} or targets={{{name!r}: None}} if it is to stay."
            )


def _shapes_in(value: Any, decoding: codecs.Decoding) -> Iterator[tuple[int, ...]]:
    """Those of the arrays, nested lists and image files in a value. A list's first member stands for all."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, Mapping):
        for member in value.values():
            yield from _shapes_in(member, decoding)
    elif isinstance(value, list | tuple) and value:
        yield from ((len(value), *shape) for shape in _shapes_in(value[0], decoding))
    elif isinstance(value, bytes | bytearray | memoryview):
        with contextlib.suppress(BadImage):
            yield mask_shape(value, decoding)
    elif isinstance(value, int | float | np.generic) or hasattr(value, "shape"):
        yield tuple(np.shape(value))
