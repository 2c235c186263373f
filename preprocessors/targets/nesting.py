"""Samples as torchvision v2 takes them: dicts, tuples and lists, to any depth."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.targets.base import Size
from preprocessors.targets.rules import is_custom

PICTURES = (tv_tensors.Image, tv_tensors.Video, PIL.Image.Image)

Path = tuple[Any, ...]  # keys and indices


def is_sample(value: Any) -> bool:
    return isinstance(value, tuple) or is_nested(value)


def is_nested(value: Any) -> bool:
    """A list of numbers or names, or of such lists, is one value."""
    return isinstance(value, Mapping | list | tuple) and not is_custom(type(value)) and not _is_literal(value)


def is_palette(value: Any) -> bool:
    """Beside another image, a picture with a palette is a mask."""
    return isinstance(value, PIL.Image.Image) and value.mode == "P"


def leaves(structure: Any) -> dict[str, Any]:
    """Each is named by its key, or by its whole path where that does not tell."""
    found: list[tuple[Path, Any]] = []
    _map(lambda *entry: found.append(entry), structure)
    uses = Counter(path[-1] for path, _ in found)
    return {
        path[-1] if isinstance(path[-1], str) and uses[path[-1]] == 1 else "/".join(map(str, ("", *path))): leaf
        for path, leaf in found
    }


def rebuilt(structure: Any, values: Iterator[Any]) -> Any:
    """`structure` with other leaves."""
    return _map(lambda path, leaf: next(values), structure)


def image_size(image: Any) -> Size | None:
    """None for what is no image. Arrays are HWC."""
    if isinstance(image, np.ndarray) and image.ndim > 1:
        return image.shape[0], image.shape[1]
    is_image = isinstance(image, PIL.Image.Image) or (isinstance(image, torch.Tensor) and image.ndim > 1)
    return tuple(F.get_size(image)) if is_image else None


def image_name(named: Mapping[str, Any]) -> str | None:
    """The leaf that is most plainly the image."""
    ranks = {name: rank for i, (name, leaf) in enumerate(named.items()) if (rank := _rank(name, leaf, i == 0))}
    return max(ranks, key=ranks.__getitem__, default=None)


def _rank(name: str, leaf: Any, first: bool) -> int:
    """How plainly a leaf is the image, from 0 for not at all."""
    if isinstance(leaf, tv_tensors.TVTensor) and not isinstance(leaf, PICTURES):
        return 0
    axes = leaf.ndim if isinstance(leaf, torch.Tensor | np.ndarray) else 0
    is_file = isinstance(leaf, bytes | bytearray | memoryview | os.PathLike)
    is_path = isinstance(leaf, str) and bool(os.path.splitext(leaf)[1])
    ranks = (
        is_file or axes == 2 or (first and isinstance(leaf, str)),
        axes > 2,
        name == "image" or (name == "/0" and (is_file or is_path)),
        isinstance(leaf, PICTURES),
        name == "image" and not isinstance(leaf, str),
    )
    return max((rank for rank, holds in enumerate(ranks, start=1) if holds), default=0)


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, list | tuple) else isinstance(value, Number | str)


def _map(change: Callable[[Path, Any], Any], structure: Any, path: Path = ()) -> Any:
    """Like pytree's `tree_map_with_path`, which takes subclasses of dict and list, and other mappings, for leaves."""
    members = {
        key: _map(change, member, (*path, key)) if is_nested(member) else change((*path, key), member)
        for key, member in (structure.items() if isinstance(structure, Mapping) else enumerate(structure))
    }
    if isinstance(structure, Mapping):
        return members
    return type(structure)(*members.values()) if hasattr(structure, "_fields") else type(structure)(members.values())
