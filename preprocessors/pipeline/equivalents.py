"""The built-in transform that does to probe images what a step of the user's did. Only pixels are evidence."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import PIL.Image
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

_LEVELS, _MEAN_LEVELS = 3.0, 0.75  # of 255: the largest difference that still matches, and the mean one
_MARGIN = 12  # pixels that a blur may reach
_FILTERS = ("BILINEAR", "BICUBIC", "NEAREST", "LANCZOS", "BOX", "HAMMING")
_PLAIN: dict[str, Callable[[Any], Any]] = {
    "RandomHorizontalFlip({p})": F.horizontal_flip,
    "RandomVerticalFlip({p})": F.vertical_flip,
    "RandomInvert({p})": F.invert,
    "RandomAutocontrast({p})": F.autocontrast,
    "RandomEqualize({p})": F.equalize,
    "RandomGrayscale({p})": lambda image: F.rgb_to_grayscale(image, 3),
    "Grayscale()": F.rgb_to_grayscale,
}


class _Guess(NamedTuple):
    text: str  # with a place for `p`, where it has one, and for the range of `value` over all calls
    make: Callable[[], Any]
    value: float = 0.0
    levels: float = _LEVELS


def equivalent(calls: Sequence[tuple[Any, Any]]) -> str | None:
    """As code, from the image that went into each call and what came out."""
    if not all(_is_image(each) for call in calls for each in call):
        return None
    acted = [(image, result) for image, result in calls if not _is_same(image, result)]
    if not acted:
        return None
    matches: list[dict[str, float]] = []
    for image, result in acted:
        guesses = (guess for guess in _guesses(image, result) if not matches or guess.text in matches[-1])
        matches.append({guess.text: guess.value for guess in guesses if _matches(guess, result)})
        if not matches[-1]:
            return None
    text, p = next(iter(matches[-1])), max(round(len(acted) / len(calls), 1), 0.05)
    values = [round(each[text], 1) for each in matches]
    code = "v2." + text.format(p=f"p={p:g}", range=(min(values), max(values)), taps=2 * round(3 * max(values)) + 1)
    return code if "{p}" in text or len(acted) == len(calls) else f"v2.RandomApply([{code}], p={p:g})"


def _guesses(image: Any, result: Any) -> Iterator[_Guess]:
    before, after = _tensor(image), _tensor(result)
    if isinstance(image, PIL.Image.Image) != isinstance(result, PIL.Image.Image) or before.dtype != after.dtype:
        if isinstance(result, PIL.Image.Image):
            yield _Guess("ToPILImage()", lambda: F.to_pil_image(image))
        else:
            scales = f"ToDtype({after.dtype}, scale=True)"
            text = scales if isinstance(image, torch.Tensor) else f"ToImage(), v2.{scales}"
            yield _Guess(
                "ToImage()" if before.dtype == after.dtype else text, lambda: F.to_dtype(before, after.dtype, True)
            )
    elif before.shape[1:] != after.shape[1:]:
        yield from _resizes(image, *after.shape[1:])
    else:
        yield from (_Guess(text, lambda apply=apply: apply(image)) for text, apply in _PLAIN.items())  # type: ignore[misc]
        if before.shape == after.shape:
            yield from _with_a_value(image, before, after)


def _resizes(image: Any, height: int, width: int) -> Iterator[_Guess]:
    size = [height, width]
    yield _Guess(f"CenterCrop({(height, width)})", lambda: F.center_crop(image, size))
    if (margin := (height - F.get_size(image)[0]) // 2) > 0:
        yield _Guess(f"Pad({margin})", lambda: F.pad(image, [margin]))
    for shown, sides in (((height, width), size), (min(size), [min(size)])):
        for name in _FILTERS:
            resize = functools.partial(F.resize, image, sides, InterpolationMode[name])
            yield _Guess(f"Resize({shown}, v2.InterpolationMode.{name})", resize, levels=1)


def _with_a_value(image: Any, before: torch.Tensor, after: torch.Tensor) -> Iterator[_Guess]:
    """Each value is fitted to the pixels."""
    x, y = before.float(), after.float()
    if before.dtype == torch.uint8:
        threshold = int(x[x != y].min()) if (x != y).any() else 0
        for near in dict.fromkeys([128, threshold]):  # the probe may lack the threshold's own level
            yield _Guess(f"RandomSolarize({near}, {{p}})", functools.partial(F.solarize, image, near), levels=0)
        for bits in range(1, 8):
            yield _Guess(f"RandomPosterize({bits}, {{p}})", functools.partial(F.posterize, image, bits), levels=0)
    unclipped = (y > y.min()) & (y < y.max())
    for name in ("brightness", "contrast", "saturation") if len(x) == 3 else ():
        adjust = functools.partial(getattr(F, f"adjust_{name}"), image)
        flat = _tensor(adjust(0.0)).float()
        factor = float(((y - flat) * (x - flat))[unclipped].sum() / ((x - flat) ** 2)[unclipped].sum())
        yield _Guess(f"ColorJitter({name}={{range}})", functools.partial(adjust, factor), factor)
    if before.is_floating_point():
        std = x.std((1, 2)) / y.std((1, 2))
        mean = x.mean((1, 2)) - std * y.mean((1, 2))
        shown = ([round(value, 3) + 0.0 for value in each.tolist()] for each in (mean, std))
        yield _Guess("Normalize({}, {})".format(*shown), lambda: F.normalize(before, mean.tolist(), std.tolist()))
    if min(x.shape[1:]) > 2 * _MARGIN:
        sigma = _sigma(x, y)
        text = "GaussianBlur({taps}, sigma={range})"  # Pillow's is three box filters, and has other edges
        yield _Guess(
            text,
            lambda: _blurred(x, sigma, y).add(0.5 * (before.dtype == torch.uint8)).to(before.dtype),
            sigma,
            levels=12,
        )


def _sigma(x: torch.Tensor, y: torch.Tensor) -> float:
    """That of the blur which takes as much detail out of a corner as the step did."""
    x, y, low, high = x[:1, :96, :96], y[:1, :96, :96], 0.05, _MARGIN / 3
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if (_blurred(x, middle, y) - x).abs().sum() < (y - x).abs().sum() else (low, middle)
    return (low + high) / 2


def _blurred(x: torch.Tensor, sigma: float, edges: torch.Tensor) -> torch.Tensor:
    taps = torch.exp(-0.5 * (torch.arange(-_MARGIN, _MARGIN + 1) / sigma) ** 2)
    for axis in (1, 2):
        x = x.unfold(axis, len(taps), 1) @ (taps / taps.sum())
    result = edges.clone()
    result[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN] = x
    return result


def _matches(guess: _Guess, result: Any) -> bool:
    try:
        made, result = _tensor(guess.make()), _tensor(result)
    except (TypeError, ValueError, RuntimeError, OSError):  # it does not take such an image
        return False
    if (made.shape, made.dtype) != (result.shape, result.dtype):
        return False
    levels = (made.float() - result.float()).abs() * (255 if result.is_floating_point() else 1)
    return bool(levels.max() <= guess.levels and levels.mean() <= _MEAN_LEVELS)


def _is_image(value: Any) -> bool:
    if isinstance(value, PIL.Image.Image):
        return value.mode in ("L", "RGB")
    return isinstance(value, torch.Tensor) and value.ndim == 3 and len(value) in (1, 3)


def _is_same(image: Any, result: Any) -> bool:
    before, after = _tensor(image), _tensor(result)
    same_type = isinstance(image, torch.Tensor) == isinstance(result, torch.Tensor) and before.dtype == after.dtype
    return same_type and torch.equal(before, after)


def _tensor(image: Any) -> torch.Tensor:
    return F.pil_to_tensor(image) if isinstance(image, PIL.Image.Image) else image.detach().as_subclass(torch.Tensor)
