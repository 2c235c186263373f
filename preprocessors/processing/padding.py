"""Pad a batch's images to one size, at the bottom and right, so that no coordinate changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors.pipeline.arguments import check_count
from preprocessors.pipeline.rows.user_code import describe
from preprocessors.pipeline.tracking.annotations import Annotations, View, rewrapped
from preprocessors.targets import Boxes, ExtraImage, Mask
from preprocessors.targets.base import Size
from preprocessors.targets.schema import CANVAS

SIZE = "{}_size"  # the column with each image's own height and width
_IGNORED = 255  # the class that torchvision's segmentation recipes leave out of the loss


@dataclass(frozen=True)
class Padding:
    size: Size | None  # None for the batch's largest
    multiple: int

    @classmethod
    def of(cls, pad_to: Any, pad_multiple: int | None) -> "Padding | None":
        check_count("pad_multiple", pad_multiple)
        if pad_to is None or (isinstance(pad_to, str) and pad_to == "largest"):
            return cls(None, pad_multiple or 1) if pad_to or pad_multiple else None
        sides = list(pad_to) if isinstance(pad_to, Sequence) else []
        if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
            raise ValueError(f"pad_to must be 'largest' or a (height, width), not {pad_to!r}.")
        return cls((int(sides[0]), int(sides[1])), pad_multiple or 1)

    def apply(
        self, view: View, annotations: Annotations, name: Callable[[int], str], channels_last: bool
    ) -> tuple[View, torch.Tensor]:
        """The view with its images stacked, and their sizes before. `name` describes one of its rows."""
        sizes = _sizes(view.images)
        size = self._common(sizes, name)
        targets = dict(view.targets)
        for column, declared in annotations.targets.items():
            rows = targets[column]
            if isinstance(declared, Mask | ExtraImage):
                targets[column] = _padded_rasters(column, view, annotations, size)
            elif getattr(declared, "normalized", False):  # they stay fractions of their own image
                continue
            for row in rows:
                if isinstance(row, tv_tensors.BoundingBoxes | tv_tensors.KeyPoints):
                    row.canvas_size = size
            if CANVAS.format(column) in targets:
                targets[CANVAS.format(column)] = [np.array(size) for _ in rows]
        images = view.images
        if not isinstance(images, torch.Tensor) or images.shape[-2:] != size:
            images = _padded(images, size, 0, channels_last)
        return view._replace(images=images, targets=targets), torch.from_numpy(sizes)

    def _common(self, sizes: np.ndarray, name: Callable[[int], str]) -> Size:
        size = -(-np.array(self.size or sizes.max(axis=0)) // self.multiple) * self.multiple
        if (larger := (sizes > size).any(axis=1)).any():
            row = int(larger.argmax())
            raise ValueError(
                "{}: the result is {}×{}, which does not fit in pad_to=({}, {}). ".format(name(row), *sizes[row], *size)
                + "Resize it in the transform, or pass a larger size or 'largest'."
            )
        return int(size[0]), int(size[1])


def _sizes(images: Any) -> np.ndarray:
    for image in images:
        if not isinstance(image, torch.Tensor) or image.ndim < 2:
            raise ValueError(f"Padding needs images, and the transform returned {describe(image)}. Leave it out.")
    if len({(image.shape[:-2], image.dtype) for image in images}) > 1:
        raise ValueError("Padding needs images with the same channels and dtype. Convert them in the transform.")
    return np.array([image.shape[-2:] for image in images], np.int64)


def _padded_rasters(column: str, view: View, annotations: Annotations, size: Size) -> Any:
    """One tensor where each row has one raster, and otherwise a list."""
    declared, rows = annotations.targets[column], view.targets[column]
    assert isinstance(declared, Mask | ExtraImage)
    dense = annotations.is_dense(column, rows)
    if isinstance(declared, Mask) and declared.instances is None and not dense:
        dense = _are_class_planes(column, view, annotations)
    fill = _fill(declared, rows[0].dtype, dense)
    if dense and len({(row.shape[:-2], row.dtype) for row in rows}) == 1:
        return rewrapped(_padded(rows, size, fill), rows[0])
    return [rewrapped(_padded([row], size, fill)[0], row) for row in rows]


def _are_class_planes(column: str, view: View, annotations: Annotations) -> bool:
    """1×H×W may be classes, as `tv_tensors.Mask(pil_image)` makes them, or one instance. Beside boxes, it is that.

    So that a row's fill never depends on its batch, masks that show this to be wrong are refused.
    """
    declarations, rows = annotations.targets, view.targets[column]
    leaders = [name for name, each in declarations.items() if column in (getattr(each, "labels", None) or ())]
    leaders += [name for name, each in declarations.items() if isinstance(each, Boxes)]
    counts = [len(entries) for entries in view.targets[leaders[0]]] if leaders else [1] * len(rows)
    fits = all(row.ndim == 2 or len(row) == count for row, count in zip(rows, counts, strict=True))
    mask = cast(Mask, declarations[column])
    if not fits and _fill(mask, rows[0].dtype, True) != _fill(mask, rows[0].dtype, False):
        raise ValueError(
            f"{column!r} may hold classes, which are padded with {_IGNORED}, or instances, which are padded with 0. "
            "Declare it as Mask(instances=False) or Mask(instances=True)."
        )
    return fits and not leaders


def _fill(declared: Mask | ExtraImage, dtype: torch.dtype, dense: bool) -> float:
    if declared.fill is not None:
        return declared.fill
    holds_classes = dense and not dtype.is_floating_point and dtype not in (torch.bool, torch.int8)
    return _IGNORED if holds_classes else 0


def _padded(rows: Sequence[torch.Tensor], size: Size, fill: float, channels_last: bool = False) -> torch.Tensor:
    first = rows[0]
    layout = torch.channels_last if channels_last and first.ndim == 3 else torch.contiguous_format
    batch = torch.empty(
        (len(rows), *first.shape[:-2], *size), dtype=first.dtype, device=first.device, memory_format=layout
    )
    for place, row in zip(batch, rows, strict=True):
        height, width = row.shape[-2:]
        place[..., :height, :width] = row.as_subclass(torch.Tensor)
        place[..., :height, width:].fill_(fill)
        place[..., height:, :].fill_(fill)
    return batch
