"""Changes of type, dtype and scale."""

from dataclasses import replace
from typing import Any

import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops.base import ByType, Form, Kind, Op

NOT_FITTED = (
    "FitNormalize has no mean and std yet. Call fit(dataset) on a TorchVisionPreprocessor that has it as a step of its "
    "Compose, outside any random container and your own code. Or use v2.Normalize(mean, std)."
)


class Become(Op):
    """Change the Python type of images whose kind is in `sources`."""

    kind: Kind
    sources: tuple[Kind, ...]

    def on(self, form: Form) -> tuple[None, Form]:
        return None, replace(form, kind=self.kind) if form.kind in self.sources else form


class Purify(Become):
    """Makes plain tensors of the targets too."""


class ToPIL(Op):
    """Floats from 0 to 1 are truncated to bytes."""

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if form.channels > 4:
            raise BadImage(f"it has {form.channels} channels, and a PIL image at most 4. Select some first.")
        if form.dtype.is_floating_point:
            return self, replace(form, kind=Kind.PIL, dtype=torch.uint8)
        if form.dtype != torch.uint8 and (form.channels > 1 or form.dtype not in (torch.int16, torch.int32)):
            raise TypeError(f"a PIL image cannot hold {form.dtype}. Put ToDtype(torch.uint8, scale=True) first.")
        return None, replace(form, kind=Kind.PIL)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return self.references(image[None], None)[0]

    def references(self, images: Any, params: Any) -> Any:
        return (
            (images * 255).to(torch.uint8)
            if isinstance(images, torch.Tensor)
            else [self.reference(x, []) for x in images]
        )


class ExpectPIL(Op):
    """Opens a step that only takes 8-bit PIL images, in grey or RGB."""

    def on(self, form: Form) -> tuple[None, Form]:
        if form.kind is not Kind.PIL or form.dtype != torch.uint8:
            raise TypeError("it takes an 8-bit PIL image. Move it before the conversion, or put ToPILImage first.")
        if form.channels not in (1, 3):
            raise BadImage("it has an alpha channel. Convert the image, or set mode='RGB'.")
        return None, form


class Cast(Op):
    dtype: torch.dtype
    scale: bool

    def on(self, form: Form) -> tuple[Op | None, Form]:
        return None if form.dtype == self.dtype else self, replace(form, dtype=self.dtype, kind=_tensor(form.kind))

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.to_dtype(image, self.dtype, self.scale)


class CastByType(Op):
    dtypes: ByType
    scale: bool

    def on(self, form: Form) -> tuple[Op | None, Form]:
        dtype = self.dtypes.get(_tensor(form.kind), default=False)
        if dtype is False:
            raise ValueError(f"it has no dtype for {_tensor(form.kind).value}. Add that key, or 'others'.")
        return (None, form) if dtype is None else Cast(dtype, self.scale).on(form)


class ToUnitTensor(Op):
    """ToTensor: uint8 becomes floats in 0..1, and other dtypes stay as they are."""

    dtype: torch.dtype
    sources: tuple[Kind, ...]

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if form.kind not in self.sources:
            return None, form
        dtype = self.dtype if form.dtype == torch.uint8 else form.dtype
        return Cast(dtype, scale=True).on(replace(form, kind=Kind.TENSOR))


class Normalize(Op):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def on(self, form: Form) -> tuple[Op, Form]:
        if not form.dtype.is_floating_point:
            raise TypeError(f"it needs floats and gets {form.dtype}. Put ToDtype(torch.float32, scale=True) first.")
        counts = {form.channels, len(self.mean), len(self.std)}
        if len(counts - {1}) > 1:
            raise BadImage(
                f"it has {form.channels} channels, against {len(self.mean)} means and {len(self.std)} deviations. "
                "Convert the image, or set mode= or layout=."
            )
        return self, replace(form, channels=max(counts), kind=_tensor(form.kind))

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.normalize(image, list(self.mean), list(self.std))


class Unfitted(Normalize):
    """Holds the place of a FitNormalize, in a plan that can be explained but not run."""


class Broadcast(Op):
    """Repeat a grey image in each of `channels`, and leave any other alone."""

    channels: int

    def on(self, form: Form) -> tuple[Op | None, Form]:
        return (self, replace(form, channels=self.channels)) if form.channels == 1 else (None, form)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return image.repeat_interleave(self.channels, dim=-3)


class ToRGB(Op):
    """Of a PIL image, this drops the alpha channel too."""

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if form.kind is Kind.PIL and form.channels in (2, 4):
            return self, replace(form, channels=3)
        return Broadcast(3).on(form)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return image[..., [0, 1, 2] if image.shape[-3] == 4 else [0, 0, 0], :, :]


def _tensor(kind: Kind) -> Kind:
    return kind if kind in (Kind.IMAGE, Kind.VIDEO) else Kind.TENSOR
