"""This package's own transforms."""

from typing import Any

import PIL.Image
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from preprocessors import codecs
from preprocessors.frontends.registry import LOWERINGS
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.convert import NOT_FITTED, Normalize, Unfitted
from preprocessors.ops.encode import LONGEST_SIDES, ToFile
from preprocessors.ops.policies import Augment
from preprocessors.ops.registered import Operation, Registered


class Encode(v2.Transform):
    """A last step that gives a file's bytes.

    Args:
        format: "JPEG", "PNG" or "WEBP".
        quality: As in Pillow.

    Notes:
        The bytes are those of Pillow's `save`, with no EXIF tags or colour profile. PNG ignores `quality`, and also
        takes uint16. An image that the format cannot hold is a bad row.
    """

    __module__ = "preprocessors"  # what a pickle names, wherever this file lies

    def __init__(self, format: str, quality: int = 90) -> None:
        super().__init__()
        self.format, self.quality = format, quality
        _to_file(self)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if type(inpt) not in (torch.Tensor, Kind.IMAGE.value) and not isinstance(inpt, PIL.Image.Image):
            return inpt
        if isinstance(inpt, PIL.Image.Image):
            if inpt.mode not in ("L", "LA", "RGB", "RGBA", "I;16"):  # such as a palette
                inpt = inpt.convert("RGBA" if inpt.has_transparency_data else "RGB")
            inpt = F.pil_to_tensor(inpt)
        op, image = _to_file(self), inpt[None] if inpt.ndim == 2 else inpt
        op.on(Form(Kind.TENSOR, image.dtype, image.shape[-3]))
        return encoded(image, op)


class FitNormalize(v2.Normalize):
    """`Normalize`, with the `mean` and `std` that a preprocessor's `fit` finds.

    Notes:
        `fit` runs the steps before it over the whole Dataset. Every pixel counts alike, and a constant channel gets the
        std 1. The values are kept in this object, so put the same one in the training and the validation transform.
    """

    __module__ = "preprocessors"

    def __init__(self) -> None:
        super().__init__([], [])

    def forward(self, *inputs: Any) -> Any:
        if not self.mean:
            raise ValueError(NOT_FITTED)
        return super().forward(*inputs)


def encoded(image: torch.Tensor, op: ToFile) -> Any:
    """The file of a CHW image, or a tuple of those of several crops or frames."""
    if image.ndim > 3:
        return tuple(encoded(each, op) for each in image)
    return codecs.encode(image.permute(1, 2, 0).numpy(force=True), op.format, op.quality)


def _to_file(step: Encode) -> ToFile:
    if str(step.format).upper() not in LONGEST_SIDES:
        raise ValueError(f"Encode's format must be one of {list(LONGEST_SIDES)}, not {step.format!r}.")
    if step.quality not in range(1, 101):
        raise ValueError(f"Encode's quality must be a whole number from 1 to 100, not {step.quality!r}.")
    return ToFile(step.format.upper(), int(step.quality))


def _normalize(step: FitNormalize) -> Normalize:
    return Normalize(tuple(step.mean), tuple(step.std)) if step.mean else Unfitted((0.0,), (1.0,))


LOWERINGS.update({Augment: Augment.ops, Encode: _to_file, FitNormalize: _normalize, Operation: Registered})
