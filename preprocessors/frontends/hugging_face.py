"""The image processors of transformers. Their settings give ops, which count only if they match on trial images."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image
import torch

from preprocessors.frontends.adapters import Adapter, NotNative, Parts, as_tensor
from preprocessors.frontends.registry import ADAPTERS, overrides
from preprocessors.frontends.torchvision.convert import normalize
from preprocessors.frontends.torchvision.resize import sampling_by
from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.convert import Become, Cast, Normalize, ToRGB
from preprocessors.ops.processors import CropMiddle, OnWhite, PadAround, PadAtEnd, ReadAs, ResizeInto, ResizeWithin
from preprocessors.ops.resize import ResizeSides, ResizeTo
from preprocessors.ops.rng import RowRng

# The classes whose code does no more than the settings say. Most models' classes only give settings to a backend.
_MODELS = "Bit", "CLIP", "ConditionalDetr", "ConvNext", "DeformableDetr", "Detr", "RTDetr", "Siglip", "ViT"
_KNOWN = {f"{model}ImageProcessor{backend}" for model in _MODELS for backend in ("", "Fast", "Pil")}
_KNOWN |= {"BaseImageProcessorFast", "PilBackend", "TorchvisionBackend"}
_TRIALS = (37, 54, 3), (61, 29, 3), (23, 90, 3), (302, 263, 3)  # odd and even margins, either way up, and a wide one
_MOST_REMEMBERED = 64
_lowered: dict[tuple[type, type, str], tuple[Op, ...] | str] = {}  # the ops, or why there are none


class Processor(Adapter):
    """An image processor, or a model's whole processor, which holds one."""

    takes_pil = True

    def ops(self) -> tuple[Op, ...]:
        settings = getattr(self.transform, "image_processor", self.transform)
        key = type(self.transform), type(settings), repr(vars(settings))
        if (ops := _lowered.get(key)) is None:
            if len(_lowered) >= _MOST_REMEMBERED:
                _lowered.clear()
            ops = _lowered[key] = self._tried(settings)
        if isinstance(ops, str):
            raise NotNative(ops)
        return ops

    def forward(self, image: Any, seed: int | None = None) -> Any:
        is_tensor = isinstance(image, torch.Tensor)
        values = self.transform(images=as_tensor(image) if is_tensor else image, return_tensors="pt")["pixel_values"]
        return values[0] if len(values) == 1 and not (is_tensor and image.ndim > 3) else values

    def on_parts(self, parts: Parts, seed: int) -> Parts:
        raise TypeError("This processor runs as written, and cannot move targets. Use torchvision's steps for them.")

    def _tried(self, settings: Any) -> tuple[Op, ...] | str:
        kind = type(settings)
        known = (
            base for base in kind.__mro__ if base.__name__ in _KNOWN and base.__module__.startswith("transformers")
        )
        base = next(known, None)
        if (
            base is None
            or overrides(kind, base, settings_too=False)
            or any(map(inspect.isroutine, vars(settings).values()))
        ):
            return "this processor has code of its own"
        converts = getattr(settings, "do_convert_rgb", False)
        shapes = [*_TRIALS, (20, 31, 4)] if converts else _TRIALS
        pictures = [PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, each, np.uint8)) for each in shapes]
        try:
            wanted = [self(picture) for picture in pictures]
            for to_rgb in [(OnWhite(),), (ToRGB(),)] if converts else [()]:  # Versions differ in that.
                ops = ReadAs(Kind.PIL), *to_rgb, *_ops(settings, base.__name__.startswith("ConvNext"))
                if all(_gives(ops, picture, values) for picture, values in zip(pictures, wanted, strict=True)):
                    return ops
        except Exception as error:  # which running it as written reports again, if the processor is at fault
            return f"its settings are not as expected ({error})"
        return "it gives other pixels than its settings say"


def _ops(settings: Any, is_convnext: bool) -> Iterator[Op]:
    backend = getattr(settings, "backend", "torchvision" if getattr(settings, "is_fast", False) else "pil")
    yield ReadAs(Kind.PIL if backend == "pil" else Kind.TENSOR)
    crops = [_pair(settings.crop_size)] if getattr(settings, "do_center_crop", False) else []
    if settings.do_resize:
        size = {name: int(side) for name, side in dict(settings.size).items() if side}
        if is_convnext and (side := size["shortest_edge"]) < 384:
            size, crops = {"shortest_edge": int(side / settings.crop_pct)}, [(side, side), *crops]
        elif is_convnext:
            size = {"height": side, "width": side}
        yield _resize(size, sampling_by(settings.resample, antialias=True, is_v2=True))
    for crop in crops:
        yield from (PadAround(crop, odd_first=backend == "pil"), CropMiddle(crop))
    yield Become(Kind.TENSOR, (Kind.PIL,))
    if settings.do_rescale or settings.do_normalize:
        factor = settings.rescale_factor if settings.do_rescale else 1
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        yield from (Cast(torch.float32, scale=False), normalize(np.divide(mean, factor), np.divide(std, factor)))
    if getattr(settings, "do_pad", False) and getattr(settings, "pad_size", None):
        yield PadAtEnd(_pair(settings.pad_size))


def _resize(size: dict[str, int], sampled: dict[str, Any]) -> Op:
    match size:
        case {"shortest_edge": short, "longest_edge": longest}:
            return ResizeWithin(short, longest, **sampled)
        case {"shortest_edge": short}:
            return ResizeSides(short, None, **sampled)
        case {"max_height": height, "max_width": width}:
            return ResizeInto((height, width), **sampled)
    return ResizeTo(_pair(size), **sampled)


def _pair(size: Any) -> tuple[int, int]:
    return int(size["height"]), int(size["width"])


def _gives(ops: tuple[Op, ...], picture: PIL.Image.Image, wanted: torch.Tensor) -> bool:
    """Whether the ops' references make `wanted`, to within the two levels that a resize may differ by."""
    image = as_tensor(picture)
    form, level = Form(Kind.PIL, image.dtype, len(image)), 1.0
    for general in ops:
        op, form = general.on(form)
        if op is not None:
            (params,) = op.draw(np.array([image.shape[-2:]]), RowRng(np.zeros(1, np.int64), 0))
            image = op.reference(image, params.tolist())
            level /= min(map(abs, op.std)) if isinstance(op, Normalize) else 1
    is_alike = (image.shape, image.dtype) == (wanted.shape, wanted.dtype)
    return is_alike and float((image.float() - wanted.float()).abs().max()) <= 2.01 * level


ADAPTERS["transformers.image_processing_base.ImageProcessingMixin"] = Processor
ADAPTERS["transformers.processing_utils.ProcessorMixin"] = Processor
