"""Notice a mask or a depth map that nobody declared, which would stay where it is while its image moves."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import torch

from preprocessors import codecs
from preprocessors.codecs.masks import mask_shape
from preprocessors.errors import BadImage
from preprocessors.targets.base import CANVASED, Size

RASTERS = (np.ndarray, torch.Tensor, PIL.Image.Image, bytes, memoryview, list)  # what a raster may come as


def moving(targets: Any) -> Any:
    """`targets=` without the columns that None declares to stay."""
    return (
        {name: each for name, each in targets.items() if each is not None} if isinstance(targets, Mapping) else targets
    )


def staying(targets: Any) -> frozenset[str] | None:
    """The columns that `targets=` declares to stay. None stands for all."""
    if isinstance(targets, Collection) and not targets:
        return None
    return frozenset(targets.keys() - moving(targets).keys() if isinstance(targets, Mapping) else ())


def check_none_is_tied(cells: Mapping[str, Any], size: Size, decoding: codecs.Decoding) -> None:
    """`cells` are the undeclared values beside an image of this size."""
    for name, cell in cells.items():
        if isinstance(cell, CANVASED):
            raise ValueError(
                f"{name!r} holds {type(cell).__name__}, which would not follow the image. Declare it in targets=, "
                f"or pass targets={{{name!r}: None}} if it is to stay as it is."
            )
        sizes = [sides for shape in shapes_in(cell, decoding) for sides in possible_sides(shape)]
        if sorted(size) in sizes:
            raise ValueError(
                f"{name!r} has the size of the image, {size[0]}×{size[1]}, and would not follow it. Declare it, as in "
                f"targets={{{name!r}: Mask()}} or ExtraImage(), or wrap it in a tv_tensor. If it is to stay as it is, "
                f"pass targets={{}} or targets={{{name!r}: None}}."
            )
        if any(_shrinks_to(each, sorted(size)) for each in sizes):
            raise ValueError(
                f"{name!r} has the proportions of the image, {size[0]}×{size[1]}, at a larger size, and would not "
                f"follow it. If max_side shrank the image without it, pack again with targets={{{name!r}: Mask()}} or "
                f"ExtraImage(). If it is to stay as it is, pass targets={{}} or targets={{{name!r}: None}}."
            )


def _shrinks_to(large: list[int], small: list[int]) -> bool:
    """As under `max_side`, with which release 0.2.0 left undeclared masks at full size. The shorter side is first."""
    return len(large) == 2 and large[1] > small[1] and round(large[0] * (small[1] / large[1])) == small[0]


def possible_sides(shape: tuple[int, ...]) -> list[list[int]]:
    """For channels last or first. They are sorted, since it may be in the image's upright or stored frame."""
    return [sorted(shape[:2]), sorted(shape[-2:])]


def shapes_in(value: Any, decoding: codecs.Decoding) -> Iterator[tuple[int, ...]]:
    """Those of the arrays, nested lists, pictures and image files in a value. A list's first member stands for all."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, Mapping):
        for member in value.values():
            yield from shapes_in(member, decoding)
    elif isinstance(value, list | tuple) and value:
        yield from ((len(value), *shape) for shape in shapes_in(value[0], decoding))
    elif isinstance(value, bytes | bytearray | memoryview):
        with contextlib.suppress(BadImage):
            yield mask_shape(value, decoding)
    elif isinstance(value, PIL.Image.Image):
        yield value.height, value.width
    elif isinstance(value, int | float | np.generic) or hasattr(value, "shape"):
        yield tuple(np.shape(value))
