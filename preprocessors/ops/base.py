"""What every op has: a draw, an output size and a slow reference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, dataclass_transform

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

from preprocessors.errors import BadRow, RowsRefused
from preprocessors.ops.rng import RowRng

LONGEST_SIDE = 2**23  # kernels hold positions in float32
LARGEST_FACTOR = 10**6  # the CPU's colour kernel clamps as int32, which is faster


class Kind(Enum):
    """The Python type that an image would have if torchvision ran the transform."""

    FILE = bytes  # only until the plan has decided what it would have been decoded to
    PACKED = memoryview  # likewise, for a picture that was packed as pixels
    PIL = PIL.Image.Image
    ARRAY = np.ndarray
    TENSOR = torch.Tensor
    IMAGE = tv_tensors.Image
    VIDEO = tv_tensors.Video


@dataclass(frozen=True)
class Form:
    """What is known of an image apart from its size."""

    kind: Kind
    dtype: torch.dtype
    channels: int
    high_bit_depth: bool = False  # from a file of over 8 bits, as floats from 0 to 1, until the first run takes it


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op:
    """One thing done to an image. Methods take a whole batch: `sizes` is int64 (N, 2), height first.

    Every subclass becomes a frozen dataclass, since plans are reused wherever their ops are equal.
    """

    random: ClassVar[bool] = False
    sets_size: ClassVar[bool] = False  # whether all its results have one size, whatever came in
    needs: ClassVar[type | None] = None  # a kind of target without which it makes no sense
    needs_host: ClassVar[bool] = False  # whether its reference works only in the CPU's memory
    # A name for each column that `draw` gives, or one name for the list of them all.
    # Users store these and the op's class name, so neither may change.
    param_names: ClassVar[tuple[str, ...] | str] = ()
    param_limits: ClassVar[tuple[float, float]] = -np.inf, np.inf

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(cls, frozen=True, kw_only=kw_only)

    @property
    def moves(self) -> bool:
        """Whether pixels change places, so that targets have to follow."""
        return False

    def on(self, form: Form) -> tuple["Op | None", Form]:
        """This op as it acts on `form` (None if it moves no pixel), and the form that it leaves."""
        return self, form

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        """One row of parameters for each image."""
        return sizes[:, :0]

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        """Which rows of parameters, from outside `draw`, are safe for the kernels, which check nothing."""
        return within(params, *self.param_limits)

    def named(self, params: list[Any]) -> dict[str, Any]:
        """One row of parameters as users see and store it."""
        names = self.param_names
        return {names: params} if isinstance(names, str) else dict(zip(names, params, strict=False))

    def unnamed(self, values: Any, like: np.ndarray) -> np.ndarray | None:
        """The row of parameters behind `values`, or None unless it has the length and kind of number of `like`."""
        names = self.named(like.tolist())
        if not isinstance(values, dict) or values.keys() != names.keys():
            return None
        try:
            row = np.array([values[name] for name in names], np.float64).ravel()
        except (TypeError, ValueError, OverflowError):
            return None
        if row.shape != like.shape or not (np.abs(row) <= 2**53).all() or (row.astype(like.dtype) != row).any():
            return None
        return row.astype(like.dtype)

    def for_frames(self, params: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """The parameters of a clip's frames, from the clip's own, which stand once for each frame."""
        return params

    def sizes_after(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return sizes

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        """The op on one (..., C, H, W) tensor, by torchvision. It serves dtypes that no kernel reads."""
        raise NotImplementedError

    def references(self, images: Any, params: np.ndarray) -> Any:
        """`reference` for each row of a tensor or a list."""
        return list(map(self.reference, images, params.tolist()))


class Motion(Op):
    """An op that moves pixels in a way that targets can follow."""

    @property
    def clamps(self) -> bool:
        """False where torchvision takes this and the next op in one go, and so clamps boxes only after that."""
        return True

    @property
    def moves(self) -> bool:
        return True

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray | None:
        """(N, 3, 3), which take a box's corners to where torchvision puts them. None if no matrix does."""
        raise NotImplementedError

    def acts(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        """The rows for which torchvision would call its function, and so clamp their boxes."""
        return np.ones(len(sizes), bool)


@dataclass(frozen=True)
class ByType:
    """A setting that torchvision lets a dict vary by the image's exact type."""

    entries: tuple[tuple[Any, Any], ...]

    @classmethod
    def of(cls, setting: Any) -> "ByType":
        entries = setting if isinstance(setting, Mapping) else {"others": setting}
        return cls(tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in entries.items()))

    def get(self, kind: Kind, default: Any = None) -> Any:
        return self.for_type(torch.Tensor if kind is Kind.ARRAY else kind.value, default)

    def for_type(self, key: type, default: Any = None) -> Any:
        entries = dict(self.entries)
        return entries.get(key, entries.get("others", default))


def within(values: np.ndarray, least: Any, most: Any) -> np.ndarray:
    """The rows of `values` that lie wholly in the range."""
    return np.all((least <= values) & (values <= most), axis=1)


def refuse(mask: np.ndarray, sizes: np.ndarray, cause: Callable[[str], str]) -> None:
    """Refuse the rows with any True in `mask`. `cause` gets each one's size as text."""
    if mask.any():
        rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1)).tolist()
        raise RowsRefused([BadRow(row, cause("{}×{}".format(*sizes[row]))) for row in rows])
