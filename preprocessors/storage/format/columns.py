"""What a packed column holds, and the Arrow type it is stored as."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from preprocessors.targets import Boxes, ExtraImage, KeyPoints, Mask
from preprocessors.targets.cells import numpy_dtype

# Encodings: how values are laid out.
PLAIN, ARRAY, ENCODED = ENCODINGS = "plain", "array", "encoded"
# Roles: what a transform does to them.
VALUE, IMAGE, LINKED = "value", "image", "linked"
BOXES, MASK, KEYPOINTS, EXTRA_IMAGE = "boxes", "mask", "keypoints", "extra_image"
DECLARATIONS: dict[str, type] = {BOXES: Boxes, MASK: Mask, KEYPOINTS: KeyPoints, EXTRA_IMAGE: ExtraImage}
ROLE_OF = {kind: role for role, kind in DECLARATIONS.items()}
ROLES = VALUE, IMAGE, LINKED, *DECLARATIONS

LABEL = "label"  # the column that class names refer to
FURTHER = "item[{}]"  # the values after the label in a dataset's tuples, by their place

_ENCODED_TYPE = pa.struct(
    [("data", pa.large_binary()), ("index", pa.large_binary()), ("header", pa.list_(pa.int64(), 3))]
)


class CellType(NamedTuple):
    """The type of one value, or of all values in a column."""

    encoding: str
    type: pa.DataType  # of an array, its elements'
    shape: tuple[int | None, ...] = ()  # of an array; None where rows differ

    def __str__(self) -> str:
        if self.encoding == ENCODED:
            return "image file"
        name = str(self.dtype) if self.is_numeric else str(self.type).replace("large_", "")
        return f"{name} array of shape {self.shape}" if self.encoding == ARRAY else name

    @property
    def stored_type(self) -> pa.DataType:
        if self.encoding == ARRAY:
            return pa.struct([("data", pa.large_list(self.type)), ("shape", pa.list_(pa.int64(), len(self.shape)))])
        return self.type

    @property
    def is_numeric(self) -> bool:
        return pa.types.is_integer(self.type) or pa.types.is_floating(self.type) or pa.types.is_boolean(self.type)

    @property
    def is_picture(self) -> bool:
        """Of an image column: whether it has files, or the pixels that they decode to. If not, it has any arrays."""
        return self.encoding == ENCODED or (self.type == pa.uint8() and self.shape[2:] in ((1,), (3,), (4,)))

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    @property
    def dtype(self) -> np.dtype:
        return numpy_dtype(self.type)

    def merge(self, other: "CellType") -> "CellType | None":
        """The kind that covers both, if there is one."""
        if NULL in (self, other):
            return other if self == NULL else self
        merged = _merge_types(self.type, other.type)
        if merged is None or self.encoding != other.encoding or len(self.shape) != len(other.shape):
            return None
        shape = tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True))
        return CellType(self.encoding, merged, shape)


NULL = CellType(PLAIN, pa.null())
IMAGE_FILE = CellType(ENCODED, _ENCODED_TYPE)


@dataclass(frozen=True)
class Column:
    name: str
    role: str
    kind: CellType
    nullable: bool = False  # whether any row is null
    declaration: Any = None  # of a target

    @property
    def has_entries(self) -> bool:
        """Whether it holds something for each instance or point, so that null stands for none of them."""
        return self.role in (BOXES, KEYPOINTS, LINKED) and (self.kind.shape[:1] == (None,) or is_list(self.kind.type))

    @property
    def is_flat(self) -> bool:
        """Whether it has entries of one shape and of whole bytes, so that a row's length says how many."""
        kind = self.kind
        return self.has_entries and kind.encoding == ARRAY and all(kind.shape[1:]) and kind.type != pa.bool_()

    def including(self, kind: CellType, where: str, nullable: bool = False) -> "Column":
        """This column with more values in it. `where` names them for the error if they do not fit."""
        merged = self.kind.merge(kind)
        if merged is None:
            raise TypeError(
                f"{where}: field {self.name!r} is {kind}, but in earlier rows it is {self.kind}. "
                "Give every row the same type and, for arrays, the same number of axes."
            )
        return replace(self, kind=merged, nullable=self.nullable or nullable or kind == NULL)


def is_list(arrow_type: pa.DataType) -> bool:
    return pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)


def covers(whole: pa.DataType, part: pa.DataType) -> bool:
    """Whether `part` is `whole`, but for places where it has seen only nulls."""
    return _merge_types(whole, part) == whole


def _merge_types(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if a.id == b.id and is_list(a):
        item = _merge_types(a.value_type, b.value_type)
        return None if item is None else (pa.list_ if pa.types.is_list(a) else pa.large_list)(item)
    if a.id == b.id and pa.types.is_struct(a) and a.names == b.names:
        fields = [(x.name, _merge_types(x.type, y.type)) for x, y in zip(a, b, strict=True)]
        return None if any(item is None for _, item in fields) else pa.struct(fields)
    return None
