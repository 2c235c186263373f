"""AutoAugment, RandAugment, TrivialAugmentWide and AugMix, and the piece that they are made of."""

import functools
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from preprocessors.ops import colour, filters, warp
from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.containers import Maybe, OneOf, branch
from preprocessors.ops.lower import Native, NotNative, lowers
from preprocessors.ops.pixels import Choose
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import AnyOf
from preprocessors.ops.weighted_sum import WeightedSum

_FACTORS: dict[str, Callable[[AnyOf], Op]] = {
    "Brightness": colour.Brightness,
    "Color": colour.Saturation,
    "Contrast": colour.Contrast,
    "Sharpness": filters.Sharpness,
}
_LEVELS: dict[str, Callable[[AnyOf], Op]] = {"Posterize": colour.Posterize, "Solarize": colour.Solarize}
_PLAIN: dict[str, Callable[[], Op]] = {
    "AutoContrast": colour.Autocontrast,
    "Equalize": colour.Equalize,
    "Invert": colour.Invert,
}
_NAMES = ("Identity", "Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY", *_FACTORS, *_LEVELS, *_PLAIN)


class Augment:
    """One operation of the auto-augment policies, to build a policy of your own with torchvision's containers.

    Args:
        name: As in torchvision's tables, such as "ShearX", "Color" or "Posterize".
        magnitudes: One, or several that are equally likely. Degrees for "Rotate", a slope for a shear, a share
            of the side for a translation (pixels without `relative`), bits for "Posterize", a share of the range
            for "Solarize", and the factor minus 1 for "Brightness", "Color", "Contrast" and "Sharpness".
        signed: Negate the magnitude half of the time.
        interpolation, fill: For the operations that move pixels, as in torchvision's policies.
    """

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
        if name not in _NAMES:
            raise ValueError(f"There is no operation {name!r}. Choose from {', '.join(_NAMES)}.")
        self.name, self.magnitudes, self.signed, self.relative = name, magnitudes, signed, relative
        self.interpolation, self.fill = interpolation, fill
        try:
            warp.warping(self)
        except NotNative as reason:
            raise ValueError(f"Augment takes the interpolation 'nearest' or 'bilinear': {reason}.") from None

    def __call__(self, image: Any) -> Any:
        """Outside a pipeline, on one tensor or PIL image."""
        if isinstance(image, PIL.Image.Image):
            return F.to_pil_image(self(F.pil_to_tensor(image)))
        for general in _augment(self):
            op, _ = general.on(Form(Kind.TENSOR, image.dtype, image.shape[-3]))
            if op is not None:
                params = op.draw(np.array([image.shape[-2:]]), RowRng(np.array([secrets.randbits(63)]), 0))
                image = op.reference(image, params[0].tolist())
        return image

    def __repr__(self) -> str:
        return f"Augment({self.name!r}, {self.magnitudes}, signed={self.signed})"


class _Entry(NamedTuple):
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


Table = tuple[_Entry, ...]


@dataclass(frozen=True)
class SubPolicy(Choose):
    """One of `turns`, each a sequence of branches with their probabilities."""

    turns: tuple[tuple[tuple[int, float], ...], ...]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        table = np.array(self.turns)
        rolls = rng.uniform(1 + table.shape[1])
        chosen = table[(rolls[:, 0] * len(table)).astype(np.int64)]
        return np.where(rolls[:, 1:] < chosen[..., 1], chosen[..., 0], -1).astype(np.int64)


def _table(policy: Any, bins: int) -> Table:
    """torchvision's own magnitudes, so that a table that the user has edited is followed."""
    if not isinstance(policy, v2.Transform):
        return _v1_table(type(policy).__name__, getattr(policy, "all_ops", True), bins)
    space = policy._AUGMENTATION_SPACE if getattr(policy, "all_ops", True) else policy._PARTIAL_AUGMENTATION_SPACE
    return _v2_table(tuple(space.items()), bins)


@functools.lru_cache(maxsize=32)
def _v2_table(space: tuple[tuple[str, Any], ...], bins: int) -> Table:
    return tuple(_entry(name, at(bins, 1, 1), at(bins, 2, 2), signed) for name, (at, signed) in space)


@functools.lru_cache(maxsize=32)
def _v1_table(kind: str, all_ops: bool, bins: int) -> Table:
    policy = getattr(v1, kind)()
    policy.all_ops = all_ops
    sizes: list[Any] = [(), ()] if kind == "TrivialAugmentWide" else [[(1, 1)], [(2, 2)]]
    unit, double = (policy._augmentation_space(bins, *size) for size in sizes)
    scales = dict.fromkeys(unit, 1) | {"Solarize": 255}
    return tuple(
        _entry(name, values.double() / scales[name], double[name][0].double() / scales[name], signed)
        for name, (values, signed) in unit.items()
    )


def _entry(name: str, at_unit_size: torch.Tensor | None, at_double: Any, signed: bool) -> _Entry:
    if name not in _NAMES:
        raise NotNative(f"its table has the unknown operation {name!r}")
    if at_unit_size is None:
        return _Entry(name, (), signed, False)
    magnitudes, relative = at_unit_size.flatten().tolist(), not torch.equal(at_unit_size, at_double)
    return _Entry(name, tuple(map(_exact_share, magnitudes) if relative else magnitudes), signed, relative)


def _exact_share(rounded: float) -> float:
    """The fraction behind a float32 share. Its rounding would cost a pixel where it gives a whole number of them."""
    exact = float(Fraction(rounded).limit_denominator(1000))
    return exact if math.isclose(exact, rounded, rel_tol=2**-22) else rounded


@functools.lru_cache(maxsize=64)
def _any_of(table: Table, warping: warp.Warping, start: int | None, stop: int | None) -> Op:
    """Any operation of the table, at any of these bins."""
    branches = tuple(branch(entry.name, *entry.ops(warping, slice(start, stop))) for entry in table)
    return OneOf(branches, (1.0,) * len(table))


@functools.lru_cache(maxsize=32)
def _sub_policies(table: Table, warping: warp.Warping, policies: tuple[Any, ...]) -> Op:
    entries = {entry.name: entry for entry in table}
    numbers: dict[tuple[int, str, int], int] = {}  # by turn too, so that a repeated step draws its sign anew
    longest = max(map(len, policies))
    turns = tuple(
        tuple((numbers.setdefault((turn, name, at or 0), len(numbers)), p) for turn, (name, p, at) in enumerate(policy))
        + ((-1, 0.0),) * (longest - len(policy))
        for policy in policies
    )
    return SubPolicy(
        tuple(branch(name, *entries[name].ops(warping, slice(at, at + 1))) for _, name, at in numbers), turns
    )


@lowers(Augment)
def _augment(step: Augment) -> tuple[Op, ...]:
    magnitudes = tuple(np.ravel(step.magnitudes).astype(float).tolist())
    return _Entry(step.name, magnitudes, step.signed, step.relative).ops(warp.warping(step))


@lowers(v1.RandAugment, v2.RandAugment)
def _rand_augment(policy: Any) -> tuple[Op, ...]:
    table, level = _table(policy, policy.num_magnitude_bins), policy.magnitude
    return (_any_of(table, warp.warping(policy), level, level + 1 or None),) * policy.num_ops


@lowers(v1.TrivialAugmentWide, v2.TrivialAugmentWide)
def _trivial_augment(policy: Any) -> tuple[Op, ...]:
    return (_any_of(_table(policy, policy.num_magnitude_bins), warp.warping(policy), None, None),)


@lowers(v1.AutoAugment, v2.AutoAugment)
def _auto_augment(policy: Any) -> tuple[Op, ...]:
    policies = policy._policies if type(policy) is v2.AutoAugment else policy.policies
    turns = tuple(tuple(map(tuple, each)) for each in policies)
    return (_sub_policies(_table(policy, 10), warp.warping(policy), turns),)


@lowers(v1.AugMix, v2.AugMix)
def _aug_mix(policy: Any) -> tuple[Op, ...]:
    one = _any_of(_table(policy, policy._PARAMETER_MAX), warp.warping(policy), None, policy.severity)
    ops: tuple[Op, ...] = (one,) * policy.chain_depth
    if policy.chain_depth <= 0:  # one, two or three operations, equally often
        ops = one, Maybe((branch("", one, Maybe((branch("", one),), 1 / 2)),), 2 / 3)
    chain: tuple[Native, ...] = branch("", *ops)
    return (WeightedSum((chain,) * policy.mixture_width, float(policy.alpha)),)
