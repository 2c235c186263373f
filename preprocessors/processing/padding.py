"""Pad a batch's images to one size, at the bottom and right, so that no coordinate changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from preprocessors.ops.scaling import scaled_size
from preprocessors.pipeline.arguments import check_count
from preprocessors.pipeline.rows.user_code import describe
from preprocessors.pipeline.tracking.annotations import Annotations, View
from preprocessors.targets import ExtraImage
from preprocessors.targets.base import Size
from preprocessors.targets.batches import stack_padded

SIZE = "{}_size"  # the column with each image's own height and width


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
        for column, spec in annotations.specs.items():
            own = _scaled(size, sizes, column, view.targets[column]) if isinstance(spec, ExtraImage) else size
            targets |= spec.padded(column, view.targets, annotations.specs, own)
        images = view.images
        if not isinstance(images, torch.Tensor) or images.shape[-2:] != size:
            images = stack_padded(images, size, 0, channels_last)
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


def _scaled(size: Size, sizes: np.ndarray, column: str, rasters: Any) -> Size:
    """`size`, for rasters that may differ from their images of these `sizes` by a whole factor."""
    scale, *others = {
        Fraction(each.shape[-2], height) for each, height in zip(rasters, sizes[:, 0].tolist(), strict=True)
    }
    if others:
        raise ValueError(f"The rows of {column!r} differ from their images by several factors. Leave out the padding.")
    if size[0] % scale.denominator or size[1] % scale.denominator:
        raise ValueError(f"{column!r} is coarser than the image. Pass pad_multiple={scale.denominator}.")
    return scaled_size(size, scale)


def _sizes(images: Any) -> np.ndarray:
    for image in images:
        if not isinstance(image, torch.Tensor) or image.ndim < 2:
            raise ValueError(f"Padding needs images, and the transform returned {describe(image)}. Leave it out.")
    if len({(image.shape[:-2], image.dtype) for image in images}) > 1:
        raise ValueError("Padding needs images with the same channels and dtype. Convert them in the transform.")
    return np.array([image.shape[-2:] for image in images], np.int64)
