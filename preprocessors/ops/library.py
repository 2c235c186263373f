"""Transforms whose work is one library call: JPEG, LinearTransformation and UniformTemporalSubsample."""

import io
from dataclasses import field, replace
from typing import Any

import numpy as np
import PIL.Image
import simplejpeg
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops.base import Form, Op, refuse
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import Between


class Recompress(Op):
    """Through JPEG and back."""

    param_names = ("quality",)
    param_limits = 1, 100
    random = needs_host = True
    quality: Between

    def on(self, form: Form) -> tuple[Op, Form]:
        if form.dtype != torch.uint8:
            raise TypeError(f"it needs uint8 and gets {form.dtype}. Put it before the conversion to floats.")
        if form.channels not in (1, 3):
            raise BadImage(f"it has {form.channels} channels, and JPEG holds 1 or 3. Convert the image.")
        return self, form

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return self.quality.at(rng.uniform(1)).astype(np.int64)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        """torchvision's own codec is deprecated. It and these two are all libjpeg-turbo."""
        if image.ndim > 3:
            return torch.stack([self.reference(frame, params) for frame in image])
        planes = [PIL.Image.fromarray(plane) for plane in image.contiguous().cpu().numpy()]
        file = io.BytesIO()
        PIL.Image.merge("RGB" if len(planes) == 3 else "L", planes).save(file, "JPEG", quality=params[0])
        pixels = simplejpeg.decode_jpeg(file.getbuffer(), "RGB" if len(planes) == 3 else "GRAY")
        return torch.from_numpy(pixels).permute(2, 0, 1).to(image.device)


class Linear(Op):
    identity: tuple[int, ...]  # of the tensors, so that an edit to them makes another op
    matrix: torch.Tensor = field(compare=False)
    mean: torch.Tensor = field(compare=False)
    channels: int = 0
    copies: dict[torch.device, list[torch.Tensor]] = field(default_factory=dict, compare=False, repr=False)

    def on(self, form: Form) -> tuple[Op, Form]:
        dtype = torch.promote_types(form.dtype, self.mean.dtype)
        return replace(self, channels=form.channels), replace(form, dtype=dtype)

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        needed = len(self.matrix)
        misfits = sizes.prod(axis=1) * self.channels != needed
        refuse(
            misfits, sizes, lambda size: f"{self.channels}×{size} is not the matrix's {needed} values. Resize first."
        )
        return sizes[:, :0]

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        if image.device not in self.copies:  # These wait, so that any stream may read them.
            self.copies[image.device] = [each.to(image.device) for each in (self.mean, self.matrix)]
        mean, matrix = self.copies[image.device]
        centred = image.reshape(-1, len(matrix)) - mean
        return (centred @ matrix.to(centred.dtype)).reshape(image.shape)

    def references(self, images: Any, params: np.ndarray) -> Any:
        return self.reference(images, []) if isinstance(images, torch.Tensor) else super().references(images, params)


class Subsample(Op):
    frames: int

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        if image.ndim < 4:
            raise ValueError(f"UniformTemporalSubsample needs clips of T×C×H×W, and got {tuple(image.shape)}.")
        return F.uniform_temporal_subsample(image, self.frames)
