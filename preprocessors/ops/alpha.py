"""PIL images. Pillow has arithmetic of its own, and treats an alpha channel apart from the colours."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import Form, Kind

# What the installed Pillow adds to a blend before it truncates: a half since release 13.
BLEND_BIAS = 0.5 * Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.75).tobytes()[0]
# Likewise for its autocontrast, which used to fall just short of some whole levels.
STRETCH_BIAS = 1e-9 * (ImageOps.autocontrast(Image.frombytes("L", (2, 1), bytes([0, 25]))).tobytes()[1] == 255)


def has_alpha(form: Form) -> bool:
    return form.kind is Kind.PIL and form.channels in (2, 4)


def is_pillows(form: Form) -> bool:
    """Whether torchvision would leave it to Pillow, in 8 bits."""
    return form.kind is Kind.PIL and form.dtype == torch.uint8


def in_pillow(function: Callable[[Any, list[Any]], Any], image: torch.Tensor, params: list[Any]) -> torch.Tensor:
    """Call an op's reference on a uint8 CHW image as a PIL image."""
    return F.pil_to_tensor(function(F.to_pil_image(image), params)).to(image.device).contiguous()
