"""PIL images with an alpha channel. Pillow treats it apart from the colours, and the tensor functions do not."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import Form, Kind


def has_alpha(form: Form) -> bool:
    return form.kind is Kind.PIL and form.channels in (2, 4)


def in_pillow(function: Callable[[Any, list[Any]], Any], image: torch.Tensor, params: list[Any]) -> torch.Tensor:
    """Call an op's reference on a uint8 CHW image as a PIL image."""
    return F.pil_to_tensor(function(F.to_pil_image(image), params)).to(image.device).contiguous()
