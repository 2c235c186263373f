"""The last op of a transform that gives files. `Execution` runs it, on its threads."""

import numpy as np
import torch

from preprocessors.errors import BadImage
from preprocessors.ops.base import Form, Op, refuse
from preprocessors.ops.rng import RowRng

LONGEST_SIDES = {"JPEG": 65500, "PNG": 2**31 - 1, "WEBP": 16383}


class ToFile(Op):
    format: str
    quality: int

    @property
    def holds_16_bits(self) -> bool:
        return self.format == "PNG"

    def on(self, form: Form) -> tuple[Op, Form]:
        if form.dtype != torch.uint8 and not (form.dtype == torch.uint16 and self.holds_16_bits):
            raise TypeError(f"it needs uint8 and gets {form.dtype}. Put ToDtype(torch.uint8, scale=True) first.")
        counts = (1, 3) if self.format == "JPEG" else (1, 2, 3, 4)
        if form.channels not in counts:
            raise BadImage(f"it has {form.channels} channels, and {self.format} holds {counts}. Convert the image.")
        return self, form

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        longest = LONGEST_SIDES[self.format]
        refuse(sizes > longest, sizes, lambda size: f"it is {size}, and {self.format} holds {longest}. Resize first.")
        return sizes[:, :0]
