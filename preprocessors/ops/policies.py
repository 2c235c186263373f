"""The pieces that auto-augment policies are made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from torchvision.transforms.v2 import functional as F

from preprocessors.ops import blends, filters, tones, warp
from preprocessors.ops.base import ByType, Form, Kind, Op
from preprocessors.ops.geometry import FILTERS_BY_MODE
from preprocessors.ops.pixels import Choose
from preprocessors.ops.registered import apply_once
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import AnyOf

_FACTORS: dict[str, Callable[[AnyOf], Op]] = {
    "Brightness": blends.Brightness,
    "Color": blends.Saturation,
    "Contrast": blends.Contrast,
    "Sharpness": filters.Sharpness,
}
_LEVELS: dict[str, Callable[[AnyOf], Op]] = {"Posterize": tones.Posterize, "Solarize": tones.Solarize}
_PLAIN: dict[str, Callable[[], Op]] = {
    "AutoContrast": tones.Autocontrast,
    "Equalize": tones.Equalize,
    "Invert": tones.Invert,
}
POLICY_OPERATIONS = ("Identity", "Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY", *_FACTORS, *_LEVELS, *_PLAIN)


class Augment:
    """One auto-augment operation, for a policy of your own.

    Args:
        name: As in torchvision's tables, such as "ShearX".
        magnitudes: One, or several to choose from: degrees, a slope, bits, a share of the range, or a factor minus 1.
        signed: Negate it half of the time.
        relative: Translate by a share of the side, not by pixels.
        interpolation, fill: As in torchvision.

    Notes:
        Degrees are for "Rotate", a slope for a shear, bits for "Posterize", a share of the range for "Solarize", and
        the factor minus 1 for "Brightness", "Color", "Contrast" and "Sharpness". "AutoContrast", "Equalize", "Invert"
        and "Identity" take none.
    """

    __module__ = "preprocessors"  # what a pickle names, wherever this file lies

    def __init__(
        self,
        name: str,
        magnitudes: float | Sequence[float] = 0.0,
        *,
        signed: bool = False,
        relative: bool = True,
        interpolation: Any = "nearest",
        fill: Any = None,
    ) -> None:
        if name not in POLICY_OPERATIONS:
            raise ValueError(f"There is no operation {name!r}. Choose from {', '.join(POLICY_OPERATIONS)}.")
        self.name, self.magnitudes, self.signed, self.relative = name, magnitudes, signed, relative
        self.interpolation, self.fill = interpolation, fill
        self._warping()

    def ops(self) -> tuple[Op, ...]:
        magnitudes = tuple(np.ravel(self.magnitudes).astype(float).tolist())
        return PolicyEntry(self.name, magnitudes, self.signed, self.relative).ops(self._warping())

    def _warping(self) -> warp.Warping:
        mode = getattr(self.interpolation, "value", self.interpolation)
        if FILTERS_BY_MODE.get(mode) not in warp.WARP_FILTERS:
            raise ValueError(f"Augment takes the interpolation 'nearest', 'bilinear' or 'bicubic', not {mode!r}.")
        return warp.Warping(FILTERS_BY_MODE[mode], ByType.of(self.fill))

    def __call__(self, image: Any) -> Any:
        """Outside a pipeline, on one tensor or PIL image."""
        kind = Kind.PIL if isinstance(image, PIL.Image.Image) else Kind.TENSOR
        image = F.pil_to_tensor(image) if kind is Kind.PIL else image
        for general in self.ops():
            op, _ = general.on(Form(kind, image.dtype, image.shape[-3]))
            if op is not None:
                image = apply_once(op, image)
        return F.to_pil_image(image) if kind is Kind.PIL else image

    def __repr__(self) -> str:
        return f"Augment({self.name!r}, {self.magnitudes}, signed={self.signed})"


class PolicyEntry(NamedTuple):
    """A row of a policy's table."""

    name: str
    magnitudes: tuple[float, ...]
    signed: bool
    relative: bool

    def ops(self, warping: warp.Warping, bins: slice = slice(None)) -> tuple[Op, ...]:
        name = self.name
        options = warping._asdict()
        if name == "Identity" or name in _PLAIN:
            return (_PLAIN[name](),) if name in _PLAIN else ()
        values = self.magnitudes[bins]
        if not values:
            raise ValueError(f"The magnitude must be below the number of bins, which is {len(self.magnitudes)}.")
        values += tuple(-value for value in values) * self.signed
        if name in _FACTORS:
            return (_FACTORS[name](AnyOf(tuple(1 + value for value in values))),)
        if name in _LEVELS:
            return (_LEVELS[name](AnyOf(values)),)
        if name == "Rotate":
            return (warp.Rotate(AnyOf(values), **options),)
        if name.startswith("Shear"):
            return (warp.Shear(int(name[-1] == "X"), AnyOf(values), **options),)
        return (warp.Translate(int(name[-1] == "X"), AnyOf(values), self.relative, **options),)


class SubPolicy(Choose):
    """One of `turns`, each a sequence of branches with their probabilities."""

    turns: tuple[tuple[tuple[int, float], ...], ...]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        table = np.array(self.turns)
        rolls = rng.uniform(1 + table.shape[1])
        chosen = table[(rolls[:, 0] * len(table)).astype(np.int64)]
        return np.where(rolls[:, 1:] < chosen[..., 1], chosen[..., 0], -1).astype(np.int64)
