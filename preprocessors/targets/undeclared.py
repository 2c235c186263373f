"""Notice a mask or a depth map that nobody declared, which would stay where it is while its image moves."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.targets.base import Size

RASTERS = (np.ndarray, torch.Tensor, PIL.Image.Image, bytes, memoryview)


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
        sizes = [sorted(each) for each in _sizes(cell, decoding)]  # it may be in the image's stored frame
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


def _sizes(cell: Any, decoding: codecs.Decoding) -> list[Any]:
    """Those that it may have."""
    if isinstance(cell, np.ndarray | torch.Tensor):
        return [tuple(cell.shape[:2]), tuple(cell.shape[-2:])]
    if isinstance(cell, PIL.Image.Image):
        return [cell.size[::-1]]
    try:
        return [tuple(codecs.read_header(cell, decoding)[:2])] if isinstance(cell, bytes | memoryview) else []
    except BadImage:
        return []
