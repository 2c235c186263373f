"""Refuse to shrink or turn an image while a column that belongs to its pixels would stay as it is."""

from collections.abc import Mapping
from typing import Any

from preprocessors import codecs
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.pictures import changes_pixels, shrunk_size
from preprocessors.targets.undeclared import possible_sides, shapes_in

_COORDINATES = 2, 3, 4  # to a point or a box


def refuse_left_behind(plain: Mapping[str, Any], header: codecs.Header, options: PackOptions, row: str) -> None:
    """`plain` are the row's undeclared values, and `header` is its image's as it came."""
    size = header.height, header.width
    is_turned = header.orientation != 1 and options.decoding.exif and changes_pixels(options, *size)
    if options.targets == {} or not (is_turned or shrunk_size(size, options) != size):
        return
    for name, value in plain.items():
        for shape in () if name in (options.targets or ()) else shapes_in(value, options.decoding):
            if sorted(size) in possible_sides(shape):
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
