"""What the targets of one row can do. Each changes as its row takes the steps of the transform."""

import colorsys
import copy
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

from preprocessors.errors import BadImage
from preprocessors.ops.base import Motion, Op
from preprocessors.ops.convert import CastByType
from preprocessors.ops.geometry import Crop
from preprocessors.ops.scaling import ONE
from preprocessors.ops.undo import RESIZE

Size = tuple[int, int]  # height and width
Pairs = Sequence[Sequence[int]]
CANVASED = (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints)  # the classes that have a `canvas_size`


class Move(NamedTuple):
    """One op, as it was drawn for one row."""

    op: Op
    size: Size  # before it
    params: list[Any]
    new_size: Size
    acts: bool  # whether it moves this row's pixels
    matrix: Any  # 3×3, from a point before it to its place after; None where no matrix says that

    @classmethod
    def each(cls, op: Op, sizes: np.ndarray, params: np.ndarray) -> list["Move"]:
        """For each row of a batch's draw."""
        new_sizes = op.sizes_after(sizes, params) if op.moves else sizes
        acts = op.acts(sizes, params).tolist() if isinstance(op, Motion) else repeat(op.moves)
        matrices = op.forward(sizes, params) if isinstance(op, Motion) else None
        columns = map(tuple, sizes.tolist()), params.tolist(), map(tuple, new_sizes.tolist()), acts
        return list(map(cls, repeat(op), *columns, repeat(None) if matrices is None else matrices))

    @classmethod
    def of(cls, op: Op, size: Size, params: Any) -> "Move":
        return cls.each(op, np.array([size]), np.array([params]))[0]


class Target:
    """Methods raise BadImage for a value that cannot be used. The caller names the row and the column."""

    kind: type = object  # the class that users see
    may_be_converted = True  # whether a step of the transform may give it another format
    stated_size: Size | None = None  # of the image, where the value says so
    scale = ONE  # of a raster, its size over the image's
    flip_pairs: Pairs = ()  # entries that swap places in a mirror
    flags: "Plain | None" = None  # says which of its entries are visible
    instances: bool | None = False  # whether it has an entry for each box; None if their numbers decide

    def follow(self, move: Move) -> None:
        """Take one op."""

    def value(self, size: Size) -> Any:
        """As hooks and rules get it, on an image of this size. They may write into it."""
        raise NotImplementedError

    def for_user_code(self, size: Size) -> Any:
        """`value`, as a step that runs as written gets it."""
        return self.value(size)

    def result(self, size: Size) -> Any:
        """`value`, as the caller gets it in the end."""
        return self.value(size)

    def fit(self, size: Size) -> None:
        """Learn the size of the image, once, before any step."""

    def find_scale(self, size: Size) -> None:
        """Before any step, where it may be larger or smaller than its image by a whole factor."""

    def assign(self, value: Any) -> None:
        raise NotImplementedError

    def count(self) -> int | None:
        """The length of its first axis, if it has one that may run along instances."""
        return None

    def valid(self, op: Any, size: Size) -> np.ndarray:
        """Which of its instances a Sanitize step for its kind keeps."""
        raise NotImplementedError

    def keep(self, wanted: np.ndarray) -> None:
        """Keep the instances for which `wanted` is True."""
        raise NotImplementedError

    def transpose(self, size: Size) -> None:
        """Swap x and y, in an image of this size."""

    def resize(self, size: Size, new_size: Size) -> None:
        """At once, and without the kernels."""

    def draw(self, picture: PIL.Image.Image, names: Sequence[Any]) -> None:
        """Show it on an RGB picture of its own size. `names` may have a caption for each instance."""

    def unpad(self, size: Size, padded: Size) -> None:
        """Bring a prediction of any resolution to `size`. It may cover the image with its padding, `padded`."""
        canvas, stride = self.stated_size or padded, padded[0] // size[0]
        if canvas == size and padded != (size[0] * stride, size[1] * stride):  # its padding has been cut off
            return
        if canvas != padded:
            self.follow(Move.of(RESIZE, canvas, padded))
        if padded != size:
            self.follow(Move.of(Crop(), padded, [0, 0, *size]))

    def undo(self, move: Move) -> None:
        """Go back through a move that has a matrix."""


class Plain(Target):
    """Labels and other values that have no place in the picture, or a `kind` that only the user's rules can move."""

    def __init__(self, value: Any, kind: type = object) -> None:
        self.content, self.kind = value, kind

    def value(self, size: Size) -> Any:
        if isinstance(self.content, torch.Tensor):
            return self.content.clone()
        is_mutable = self.kind is not object or isinstance(self.content, np.ndarray | list | dict)
        return copy.deepcopy(self.content) if is_mutable else self.content

    def result(self, size: Size) -> Any:
        return self.content

    def assign(self, value: Any) -> None:
        self.content = value

    def count(self) -> int | None:
        sized = hasattr(self.content, "__len__") and getattr(self.content, "shape", None) != ()
        return len(self.content) if sized and not isinstance(self.content, str | bytes) else None

    def keep(self, wanted: np.ndarray) -> None:
        if isinstance(self.content, list | tuple):
            self.content = [entry for entry, stays in zip(self.content, wanted, strict=True) if stays]
        else:
            self.content = self.content[wanted]


def colour_of(number: int) -> tuple[int, ...]:
    """For drawing an instance or a class. Steps of the golden ratio keep neighbours' hues apart."""
    return tuple(map(int, colorsys.hsv_to_rgb(number * 0.618 % 1, 0.85, 255)))


def mirrored_order(pairs: Pairs, count: int) -> np.ndarray:
    """Where each of `count` entries comes from after a flip."""
    if (largest := max(map(max, pairs))) >= count:
        raise BadImage(f"flip_pairs goes up to {largest}, and it has {count} entries, from 0. Correct the pairs.")
    order, swaps = np.arange(count), np.array(pairs)
    order[swaps] = swaps[:, ::-1]
    return order


def dtype_for(op: CastByType, kind: type) -> torch.dtype | None:
    dtype = op.dtypes.for_type(kind, default=False)
    if dtype is False:
        raise ValueError(f"ToDtype has no dtype for {kind.__name__}. Add that key, or 'others': None.")
    return dtype
