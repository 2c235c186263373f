"""The values of `targets=`, which say what a column holds."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from preprocessors.ops.cleanup import box_format

Pairs = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Boxes:
    """An array of boxes for each row.

    Args:
        format: One of torchvision's: XYXY, XYWH, CXCYWH, or the rotated XYWHR, CXCYWHR and XYXYXYXY.
        labels: The columns with an entry for each box, which goes when its box does. They may be targets too.
            By default the column "labels", and any that SanitizeBoundingBoxes's `labels_getter` picks.
        clamping_mode: "soft", "hard" or None, as for `tv_tensors.BoundingBoxes`.
        normalized: True for fractions of the image's width and height, as YOLO writes them, and False for pixels.
            By default pixels, and a row that lies wholly between 0 and 1 is refused.
    """

    format: str
    labels: Sequence[str] | None = None
    _: KW_ONLY
    clamping_mode: str | None = "soft"
    normalized: bool | None = None

    def __post_init__(self) -> None:
        if self.clamping_mode not in ("soft", "hard", None):
            raise ValueError(f"clamping_mode must be 'soft', 'hard' or None, not {self.clamping_mode!r}.")
        _check_normalized(self.normalized)
        _set(self, format=box_format(self.format).name, labels=_names(self.labels))


@dataclass(frozen=True, kw_only=True)
class Mask:
    """Class ids (H, W) or a mask for each instance (N, H, W): an array, a PNG or its path, or a list of those.

    Args:
        instances: Whether there is a mask for each box. By default, where there are several masks and boxes.
        fill: For padding and what a warp uncovers. By default each step's own.
    """

    instances: bool | None = None
    fill: float | None = None


@dataclass(frozen=True)
class KeyPoints:
    """Points (K, 2) or (N, K, 2) for each row. A third number after x and y is the visibility.

    Args:
        flip_pairs: Numbers of points that swap places in a mirror, such as the eyes.
        visibility: A column of flags (K) or (N, K). A flag becomes 0 when its point leaves the picture.
        labels: The columns with an entry for each group of points. By default, those that SanitizeKeyPoints picks.
        normalized: As for `Boxes`.
    """

    flip_pairs: Pairs = ()
    _: KW_ONLY
    visibility: str | None = None
    labels: Sequence[str] | None = None
    normalized: bool | None = None

    def __post_init__(self) -> None:
        _check_normalized(self.normalized)
        _set(self, flip_pairs=_pairs(self.flip_pairs), labels=_names(self.labels))


@dataclass(frozen=True, kw_only=True)
class ExtraImage:
    """A further image of the same size, such as depth or a heat map. It gets only the steps that move pixels.

    Args:
        colour: Give it every step, with the image's own draws, as for the second picture of a stereo pair.
        interpolation: "nearest" or "bilinear". By default each step's own.
        fill: For padding and what a warp uncovers.
        flip_pairs: Numbers of channels that swap places in a mirror.
    """

    colour: bool = False
    interpolation: str | None = None
    fill: float = 0
    flip_pairs: Pairs = ()

    def __post_init__(self) -> None:
        _set(self, flip_pairs=_pairs(self.flip_pairs))
        if self.interpolation not in ("nearest", "bilinear", None):
            raise ValueError(f"interpolation must be 'nearest', 'bilinear' or None, not {self.interpolation!r}.")
        if self.colour and (self.interpolation or self.fill or self.flip_pairs):
            raise ValueError("With colour=True it is treated just like the image, so it takes no other option.")


Declaration = Boxes | Mask | KeyPoints | ExtraImage | type  # a class of the user's, with rules


def _set(declaration: Any, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(declaration, name, value)


def _check_normalized(value: Any) -> None:
    if not isinstance(value, bool | None):
        raise TypeError(f"normalized must be True, False or None, not {value!r}.")


def _names(columns: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    return (columns,) if isinstance(columns, str) else tuple(columns)


def _pairs(pairs: Pairs) -> tuple[tuple[int, ...], ...]:
    numbers = [int(number) for pair in pairs if hasattr(pair, "__len__") and len(pair) == 2 for number in pair]
    if len(set(numbers)) != 2 * len(pairs) or min(numbers, default=0) < 0:
        raise ValueError(f"flip_pairs must be pairs of numbers from 0, each used once, such as [(1, 2)], not {pairs}.")
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))
