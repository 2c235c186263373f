"""The values of `targets=`, which say what a column holds."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.codecs.masks import encode_mask
from preprocessors.errors import BadImage
from preprocessors.ops.cleanup import box_format
from preprocessors.ops.scaling import scale_between
from preprocessors.targets.base import Pairs, Plain, Size, Target
from preprocessors.targets.boxes import BoxSet
from preprocessors.targets.cells import as_coordinates
from preprocessors.targets.nesting import PICTURES, is_nested, is_palette, leaves
from preprocessors.targets.points import PointSet
from preprocessors.targets.rasters import PairedImage, Planes
from preprocessors.targets.rules import FullImage, is_custom
from preprocessors.targets.specs import (
    CANVAS,
    FORMAT,
    ClassSpec,
    Columns,
    Context,
    CoordinateSpec,
    RasterSpec,
    Rename,
    TargetSpec,
)

FLAGS = "{}_visibility"  # the name under which the third number of keypoints travels, apart from them
_IGNORED = 255  # the class that torchvision's segmentation recipes leave out of the loss


@dataclass(frozen=True)
class Boxes(CoordinateSpec):
    """Declares a column of boxes.

    Args:
        format: XYXY, XYWH, CXCYWH, or the rotated XYWHR, CXCYWHR and XYXYXYXY.
        labels: The columns with an entry for each box, which is dropped with it. By default "labels".
        clamping_mode: As in torchvision.
        normalized: True for fractions of the image's sides, and False for pixels.

    Notes:
        The `labels` may be targets too, such as the keypoints of a pose in each box. By default they also include any
        that SanitizeBoundingBoxes's `labels_getter` picks. Where `normalized` is not given, a row that lies wholly
        between 0 and 1 is refused. Steps, hooks and user code always get pixels.
    """

    __module__ = "preprocessors"  # what a pickle names, wherever this file lies

    format: str
    labels: Sequence[str] | None = None
    _: KW_ONLY
    clamping_mode: str | None = "soft"
    normalized: bool | None = None

    kind = tv_tensors.BoundingBoxes
    notes = FORMAT, CANVAS

    def __post_init__(self) -> None:
        if self.clamping_mode not in ("soft", "hard", None):
            raise ValueError(f"clamping_mode must be 'soft', 'hard' or None, not {self.clamping_mode!r}.")
        super().__post_init__()
        object.__setattr__(self, "format", box_format(self.format).name)

    def read(self, name: str, cell: Any, context: Context) -> Target:
        format, note = box_format(self.format), context.row.get(FORMAT.format(name))
        stated = cell.format if isinstance(cell, self.kind) else note and note.content
        if stated and box_format(stated) is not format:
            raise BadImage(
                f"it is declared as {format.name} and says that it is {box_format(stated).name}. Declare that."
            )
        return self._declared(BoxSet(cell, format, self.clamping_mode), name, context)

    def renamed(self, rename: Rename) -> TargetSpec:
        has_lost_default = self.labels is None and rename("labels") not in (None, "labels")
        return self.with_options(labels=[rename("labels")]) if has_lost_default else super().renamed(rename)


@dataclass(frozen=True, kw_only=True)
class Mask(RasterSpec):
    """Declares class ids (H, W) or instance masks (N, H, W), as arrays, PNGs or paths.

    Args:
        instances: Whether there is a mask for each box. By default, for (N, H, W).
        fill: For padding and what a warp uncovers.

    Notes:
        A cell may also be a list of masks. They keep their dtype and exact ids, and a palette PNG gives its indices.
        The default fill is each step's own.
    """

    __module__ = "preprocessors"

    instances: bool | None = None
    fill: float | None = None

    kind = tv_tensors.Mask
    interpolation = "nearest"

    def read(self, name: str, cell: Any, context: Context) -> Target:
        return Planes(cell, self, context.decoding)

    def blank(self, cell: Any, size: Size, decoding: codecs.Decoding) -> Any:
        like = _planes_or(cell, self, decoding, torch.zeros((0,) * (2 + bool(self.instances)), dtype=torch.uint8))
        return like.new_zeros(*like.shape[:-2], *size) if self.is_dense([like]) else like.new_zeros(0, *size)

    def is_dense(self, rows: Sequence[Any]) -> bool:
        return all(row.ndim == 2 for row in rows) if self.instances is None else not self.instances

    def padded(self, name: str, columns: Columns, specs: Mapping[str, TargetSpec], size: Size) -> Columns:
        rows = columns[name]
        dense = self.is_dense(rows) or (self.instances is None and self._are_class_planes(name, columns, specs))
        if dense and rows[0].dtype == torch.uint16 and self.fill is None and self.instances is None:
            raise ValueError(
                f"{name!r} has 16 bits, so it may hold classes, which are padded with {_IGNORED}, or depth or ids, of "
                "which that is a value. Declare it in targets= as Mask(fill=0), or with another fill."
            )
        return {name: self._padded(rows, size, self._padding(rows[0].dtype, dense), dense)}

    def _are_class_planes(self, name: str, columns: Columns, specs: Mapping[str, TargetSpec]) -> bool:
        """1×H×W may be classes, as `tv_tensors.Mask(pil_image)` makes them, or one instance. Beside boxes, it is that.

        So that a row's fill never depends on its batch, masks that show this to be wrong are refused.
        """
        rows = columns[name]
        leaders = [other for other, spec in specs.items() if name in (spec.labels or ())]
        leaders += [other for other, spec in specs.items() if isinstance(spec, Boxes)]
        counts = [len(entries) for entries in columns[leaders[0]]] if leaders else [1] * len(rows)
        fits = all(row.ndim == 2 or len(row) == count for row, count in zip(rows, counts, strict=True))
        if not fits and self._padding(rows[0].dtype, True) != self._padding(rows[0].dtype, False):
            raise ValueError(
                f"{name!r} may hold classes, which are padded with {_IGNORED}, or instances, which are padded with 0. "
                "Declare it as Mask(instances=False) or Mask(instances=True)."
            )
        return fits and not leaders

    def _padding(self, dtype: torch.dtype, dense: bool) -> float:
        if self.fill is not None:
            return self.fill
        holds_classes = dense and not dtype.is_floating_point and dtype not in (torch.bool, torch.int8)
        return _IGNORED if holds_classes else 0

    def stored(self, value: torch.Tensor) -> bytes:
        return encode_mask(super().stored(value))


@dataclass(frozen=True)
class KeyPoints(CoordinateSpec):
    """Declares points (K, 2) or (N, K, 2). A third number is the visibility.

    Args:
        flip_pairs: Points that swap places in a mirror, such as the eyes.
        visibility: A column of flags. A flag becomes 0 when its point leaves the picture.
        labels, normalized: As for `Boxes`.

    Notes:
        The default `labels` are those that SanitizeKeyPoints picks. User code that mirrors must swap the pairs itself.
    """

    __module__ = "preprocessors"

    flip_pairs: Pairs = ()
    _: KW_ONLY
    visibility: str | None = None
    labels: Sequence[str] | None = None
    normalized: bool | None = None

    kind = tv_tensors.KeyPoints
    empty_shape = 0, 0, 2

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "flip_pairs", _pairs(self.flip_pairs))

    def read(self, name: str, cell: Any, context: Context) -> Target:
        flags = context.row[self.visibility] if self.visibility else None
        if flags is None and (coords := as_coordinates(cell)).shape[-1:] == (3,):
            cell = coords[..., :2]
            flags = context.row[FLAGS.format(name)] = Plain(torch.from_numpy(coords[..., 2].copy()))
        return self._declared(PointSet(cell, self.flip_pairs, flags), name, context)


@dataclass(frozen=True, kw_only=True)
class ExtraImage(RasterSpec):
    """Declares a further image, such as depth, of the image's size or a whole factor of it.

    Args:
        colour: Give it every step, not only those that move pixels.
        interpolation: "nearest" or "bilinear"; by default each step's own.
        fill: As for `Mask`.
        flip_pairs: Channels that swap places in a mirror.

    Notes:
        It keeps its factor, and the transform's sizes are the image's. Where the image is the finer one, crops and
        shifts keep to the coarser grid. Its values are not changed, so vectors that must turn, such as flow, need a
        `rule`. User code gets it as a Mask, so that colour changes pass it by.
    """

    __module__ = "preprocessors"

    colour: bool = False
    interpolation: str | None = None
    fill: float = 0
    flip_pairs: Pairs = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "flip_pairs", _pairs(self.flip_pairs))
        if self.interpolation not in ("nearest", "bilinear", None):
            raise ValueError(f"interpolation must be 'nearest', 'bilinear' or None, not {self.interpolation!r}.")
        if self.colour and (self.interpolation or self.fill or self.flip_pairs):
            raise ValueError("With colour=True it is treated just like the image, so it takes no other option.")

    @property
    def kind(self) -> type:
        return FullImage if self.colour else tv_tensors.Image

    def read(self, name: str, cell: Any, context: Context) -> Target:
        sides = sorted(context.size or ())
        if not self.colour and sides and isinstance(cell, np.ndarray) and cell.ndim == 3:
            cell = _channels_first(cell, sides, not context.predicted)
        target = PairedImage(cell, context.decoding) if self.colour else Planes(cell, self, context.decoding)
        target.may_scale = bool(sides)  # only where it is declared: torchvision would give both pictures one size
        return target

    def blank(self, cell: Any, size: Size, decoding: codecs.Decoding) -> Any:
        if self.colour and not isinstance(cell, np.ndarray):
            return codecs.encode_jpeg(np.zeros((*size, 3), np.uint8), quality=50)
        like = _planes_or(cell, self, decoding, torch.zeros(0, 0))
        return like.new_zeros(*sorted(like.shape)[:-2], *size)  # the channels may come first or last

    def is_dense(self, rows: Sequence[Any]) -> bool:
        return True

    def padded(self, name: str, columns: Columns, specs: Mapping[str, TargetSpec], size: Size) -> Columns:
        return {name: self._padded(columns[name], size, self.fill or 0, dense=True)}


Declaration = TargetSpec | type  # one of the classes above, or a class of the user's
Targets = Mapping[str, Declaration]


def specs_of(targets: Targets) -> dict[str, TargetSpec]:
    """Check `targets=`, and give users' classes the interface that the others have."""
    if not isinstance(targets, Mapping):
        raise TypeError(f"targets must be a dict by column, such as {{'boxes': Boxes('XYXY')}}, not {targets!r}.")
    for name, declared in targets.items():
        if not (is_custom(declared) if isinstance(declared, type) else isinstance(declared, TargetSpec)):
            raise TypeError(
                f"The target {name!r} is declared as {declared!r}. Use Boxes(...), Mask(), KeyPoints() or "
                "ExtraImage(), or a class of your own that has a rule."
            )
    return {name: ClassSpec(each) if isinstance(each, type) else each for name, each in targets.items()}


def implied_by(value: Any) -> TargetSpec | None:
    """The declaration that a value's class stands for."""
    if is_custom(type(value)):
        return ClassSpec(type(value))
    if isinstance(value, tv_tensors.BoundingBoxes):
        return Boxes(value.format.name, clamping_mode=value.clamping_mode)
    if isinstance(value, tv_tensors.KeyPoints):
        return KeyPoints()
    if isinstance(value, tv_tensors.Mask) or is_palette(value):
        return Mask()
    return ExtraImage(colour=True) if isinstance(value, PICTURES) else None


def implied(cells: Mapping[str, Any]) -> dict[str, TargetSpec]:
    """Those of a row's columns."""
    for name, cell in cells.items():
        if isinstance(cell, dict | list | tuple) and is_nested(cell) and (inner := implied(leaves(cell))):
            raise TypeError(
                f"{name!r} has the target {next(iter(inner))!r} inside it. Give each target a key of its own."
            )
    return {name: spec for name, cell in cells.items() if (spec := implied_by(cell))}


def _channels_first(cell: np.ndarray, sides: list[int], may_scale: bool) -> np.ndarray:
    """`sides` are the image's, sorted."""
    first, last = (scale_between(sorted(own), sides) for own in (cell.shape[1:], cell.shape[:2]))
    if first == 1 or (may_scale and first and not last):
        return cell
    if last == 1 or (may_scale and last and not first):
        return np.moveaxis(cell, 2, 0)
    raise BadImage(
        f"its shape is {cell.shape}, and the image's sides are {sides[0]} and {sides[1]}. Make them agree. "
        "A prediction of another size could be C×H×W or H×W×C, so pass that as a C×H×W tensor."
    )


def _planes_or(cell: Any, spec: RasterSpec, decoding: codecs.Decoding, default: torch.Tensor) -> torch.Tensor:
    try:
        return Planes(cell, spec, decoding).planes((0, 0))
    except BadImage:
        return default


def _pairs(pairs: Pairs) -> tuple[tuple[int, ...], ...]:
    numbers = [int(number) for pair in pairs if hasattr(pair, "__len__") and len(pair) == 2 for number in pair]
    if len(set(numbers)) != 2 * len(pairs) or min(numbers, default=0) < 0:
        raise ValueError(f"flip_pairs must be pairs of numbers from 0, each used once, such as [(1, 2)], not {pairs}.")
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))
