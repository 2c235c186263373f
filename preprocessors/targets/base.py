"""What every kind of target can do. A target belongs to one row, and changes as that row takes its steps."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from preprocessors.errors import BadImage
from preprocessors.ops.base import Op
from preprocessors.ops.convert import CastByType
from preprocessors.targets.declarations import Pairs

Size = tuple[int, int]


class Move(NamedTuple):
    """One op, as it was drawn for some rows."""

    op: Op
    sizes: np.ndarray
    params: np.ndarray
    new_sizes: np.ndarray

    @classmethod
    def of(cls, op: Op, sizes: np.ndarray, params: np.ndarray) -> "Move":
        return cls(op, sizes, params, op.sizes_after(sizes, params) if op.moves else sizes)

    def take(self, rows: Any) -> "Move":
        return Move(self.op, self.sizes[rows], self.params[rows], self.new_sizes[rows])


class Target:
    """Methods raise BadImage for a value that cannot be used. The caller names the row and the column."""

    kind: type = object  # the class that users see
    stated_size: Size | None = None  # of the image, where the value says so

    @property
    def batch_key(self) -> Hashable:
        """Equal for targets that `follow` can take together."""
        return type(self).__name__

    @classmethod
    def follow(cls, targets: Sequence[Self], move: Move) -> None:
        """Take one op, each target with its own row of `move`."""

    def value(self, size: Size) -> Any:
        raise NotImplementedError

    def result(self, size: Size) -> Any:
        """`value`, as the caller gets it in the end."""
        return self.value(size)

    def fit(self, size: Size) -> None:
        """Learn the size of the image, once, before any step."""

    def assign(self, value: Any) -> None:
        raise NotImplementedError

    def count(self) -> int | None:
        """The length of its first axis, if it has one that may run along instances."""
        raise NotImplementedError

    def keep(self, wanted: np.ndarray) -> None:
        """Keep the instances for which `wanted` is True."""
        raise NotImplementedError

    def transpose(self, size: Size) -> None:
        """Swap x and y, in an image of this size."""


class Plain(Target):
    """Labels, and anything else that has no place in the picture."""

    def __init__(self, value: Any) -> None:
        self.content = value

    def value(self, size: Size) -> Any:
        return self.content

    def assign(self, value: Any) -> None:
        self.content = value

    def detach(self) -> None:
        """Before user code gets it, since that may write into it."""
        if isinstance(self.content, torch.Tensor):
            self.content = self.content.clone()
        elif self.kind is not object or isinstance(self.content, np.ndarray | list | dict):
            self.content = copy.deepcopy(self.content)

    def count(self) -> int | None:
        sized = hasattr(self.content, "__len__") and getattr(self.content, "shape", None) != ()
        return len(self.content) if sized and not isinstance(self.content, str | bytes) else None

    def keep(self, wanted: np.ndarray) -> None:
        if isinstance(self.content, list | tuple):
            self.content = [entry for entry, stays in zip(self.content, wanted, strict=True) if stays]
        else:
            self.content = self.content[wanted]


def as_array(value: Any, floats: type = np.float32) -> np.ndarray:
    """A cell as a new array of numbers. Python's floats become `floats`."""
    if isinstance(value, torch.Tensor):
        value = value.as_subclass(torch.Tensor)
        return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True))
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    try:
        array = np.array([] if value is None else value)
    except ValueError:
        raise BadImage("its entries differ in length. Give each the same number of values.") from None
    if array.dtype.kind not in "biuf":
        raise BadImage(
            f"it holds {'nulls or objects' if array.dtype == object else array.dtype}, not numbers. Correct it."
        )
    from_python = array.dtype == np.float64 and not isinstance(value, np.ndarray)
    return array.astype(floats if from_python else array.dtype.newbyteorder("="), copy=False)


def as_coordinates(value: Any) -> np.ndarray:
    """With a dtype that can hold a point that has left the picture."""
    array = as_array(value)
    return array.astype(np.int64) if array.dtype.kind in "bu" else array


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
