"""What every column of targets can do, and what the kinds with coordinates, or with pixels, have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.ops.base import ByType, Op
from preprocessors.ops.geometry import Filter, Pad, Resample
from preprocessors.ops.warp import Warp
from preprocessors.targets.base import CANVASED, Plain, Size, Target
from preprocessors.targets.batches import rewrapped, stack_padded
from preprocessors.targets.cells import as_labels, number_type
from preprocessors.targets.coordinates import Coordinates

# Notes: columns that say what a tv_tensor would, and a plain array of coordinates cannot.
FORMAT, CANVAS = "{}_format", "{}_canvas_size"

Columns = Mapping[str, Any]  # a batch's targets by name, each with an entry for every row
Rename = Callable[[str], str | None]  # gives None for a column that is gone


class Context(NamedTuple):
    """What lies around a cell that is being read."""

    decoding: codecs.Decoding
    size: Size | None  # of the image, upright or as stored
    row: dict[str, Any]  # the other columns, as targets
    predicted: bool = False  # whether a raster may have any size, which then cannot show its layout


class TargetSpec:
    """Describes a column. This base class serves for labels, and the kinds of target override it."""

    is_raster = False  # if so, text in a cell names a file
    has_coordinates = False
    takes_objects = False  # if so, a cell is handed over as the Python value that it is
    kind: Any = object  # the class that rules are registered for
    notes: tuple[str, ...] = ()  # of FORMAT and CANVAS, those that it has
    empty_shape: Any = None  # of a row without instances, where a batch has no other row to go by
    # The options of some kinds, with the values that hold for all others. `Any` lets frozen dataclasses override them.
    labels: Any = ()
    visibility: Any = None
    normalized: Any = False
    colour: Any = False
    interpolation: Any = None
    instances: Any = False
    flip_pairs: Any = ()

    def list_dtype(self, arrow_type: Any) -> Any:
        """The dtype of the array that a cell of nested lists becomes. None leaves the lists."""
        return None if self.takes_objects else number_type(arrow_type)

    def read(self, name: str, cell: Any, context: Context) -> Target:
        """Raises BadImage for a cell that cannot be used."""
        return Plain(as_labels(cell))

    def blank(self, cell: Any, size: Size, decoding: codecs.Decoding) -> Any:
        """A cell of the same type that marks nothing on an image of `size`. `cell` may be unusable."""
        return cell[:0] if isinstance(cell, list) or getattr(cell, "ndim", 0) > 0 else cell

    def is_dense(self, rows: Sequence[Any]) -> bool:
        """Whether rows stack as their images do. That must not depend on how many instances a batch happens to have."""
        return False

    def padded(self, name: str, columns: Columns, specs: Mapping[str, "TargetSpec"], size: Size) -> Columns:
        """The columns that change when the images are padded to `size`."""
        for row in columns[name]:
            if isinstance(row, CANVASED):
                row.canvas_size = size
        return {note: [np.array(size) for _ in columns[name]] for note in [CANVAS.format(name)] if note in columns}

    def stored(self, value: torch.Tensor) -> Any:
        """A row's value as a pack holds it: an array, bytes, or None if it shows neither a type nor a shape."""
        return None if value.shape == (0,) else value.numpy(force=True)

    def can_read(self, packed: "TargetSpec") -> bool:
        """Whether a column that was packed as `packed` may be declared as this."""
        is_alike = type(packed) is type(self) and getattr(packed, "format", None) == getattr(self, "format", None)
        return is_alike or self.takes_objects or (self.is_raster and packed.is_raster)

    def with_options(self: Any, **options: Any) -> "TargetSpec":
        """A copy with those of `options` that this kind has."""
        return replace(self, **{each.name: options[each.name] for each in fields(self) if each.name in options})

    def renamed(self, rename: Rename) -> "TargetSpec":
        """With new names for the columns that it refers to."""
        labels = self.labels and [new for old in self.labels if (new := rename(old))]
        return self.with_options(labels=labels, visibility=self.visibility and rename(self.visibility))


LABELS = TargetSpec()


@dataclass(frozen=True)
class ClassSpec(TargetSpec):
    """A class of the user's, which has rules."""

    kind: type

    takes_objects = True

    def read(self, name: str, cell: Any, context: Context) -> Target:
        value = cell if isinstance(cell, self.kind) else self.kind(cell)
        return Plain(value, type(value))

    def blank(self, cell: Any, size: Size, decoding: codecs.Decoding) -> Any:
        return cell


class CoordinateSpec(TargetSpec):
    has_coordinates = True
    notes: tuple[str, ...] = (CANVAS,)

    def __post_init__(self) -> None:
        if not isinstance(self.normalized, bool | None):
            raise TypeError(f"normalized must be True, False or None, not {self.normalized!r}.")
        if self.labels is not None:
            object.__setattr__(self, "labels", (self.labels,) if isinstance(self.labels, str) else tuple(self.labels))

    def list_dtype(self, arrow_type: Any) -> type:
        return np.float32  # whether a block's lists hold integers or floats can be chance

    def _declared(self, target: Coordinates, name: str, context: Context) -> Target:
        """`target`, with what this and the row's note say of its canvas."""
        target.normalized = self.normalized
        if (note := context.row.get(CANVAS.format(name))) and note.content is not None:
            target.stated_size = int(note.content[0]), int(note.content[1])
        return target

    def padded(self, name: str, columns: Columns, specs: Mapping[str, TargetSpec], size: Size) -> Columns:
        return {} if self.normalized else super().padded(name, columns, specs, size)  # fractions of their own image

    def stored(self, value: torch.Tensor) -> Any:
        return None if value.shape == (0, 2) else value.numpy(force=True).astype(np.float32)


class RasterSpec(TargetSpec):
    is_raster = True
    fill: Any  # None for each op's own

    @property
    def is_exact(self) -> bool:
        return self.interpolation == "nearest"

    def fill_in(self, op: Op) -> float:
        if self.fill is not None or not isinstance(op, Pad | Warp):
            return self.fill or 0
        fill = np.ravel(op.fills.for_type(tv_tensors.Mask) or 0).tolist()
        return fill[0] if len(fill) == 1 else 0  # a colour is meant for the image only

    def applied_to(self, op: Op, fill: Any) -> Op:
        """`op`, with the filter for this raster and with this fill."""
        if isinstance(op, Pad | Warp):
            op = replace(op, fills=ByType.of(fill))
        is_bicubic_warp = isinstance(op, Warp) and op.filter is Filter.BICUBIC  # which only PIL images have
        if not isinstance(op, Resample | Warp) or (self.interpolation is None and not is_bicubic_warp):
            return op
        if not self.is_exact:
            return replace(op, filter=Filter.BILINEAR)
        centred = isinstance(op, Resample) and (
            self.kind is not tv_tensors.Mask or (op.filters_masks and op.filter is Filter.NEAREST_EXACT)
        )
        return replace(op, filter=Filter.NEAREST_EXACT if centred else Filter.NEAREST)

    def stored(self, value: torch.Tensor) -> Any:
        if value.ndim > 3:
            raise BadImage(f"its shape is {tuple(value.shape)}. It must be H×W or N×H×W. Reshape it.")
        return value.numpy(force=True)

    @staticmethod
    def _padded(rows: Sequence[torch.Tensor], size: Size, fill: float, dense: bool) -> Any:
        if dense and len({(row.shape[:-2], row.dtype) for row in rows}) == 1:
            return rewrapped(stack_padded(rows, size, fill), rows[0])
        return [rewrapped(stack_padded([row], size, fill)[0], row) for row in rows]


def notes_of(name: str) -> tuple[str, str]:
    """The columns that may describe the coordinates in this one."""
    return FORMAT.format(name), CANVAS.format(name)
