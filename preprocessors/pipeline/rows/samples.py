"""Sort whatever holds images into groups that one kernel call can read."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.errors import BadImage, BadRow
from preprocessors.files import read_file
from preprocessors.images import ADDRESS, ChannelsLast, Encoded, Pixels
from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline.rows.groups import Group, by_form

_PLAIN_MODES = ("L", "LA", "RGB", "RGBA")
_NUMBER_MODES = ("I", "I;16", "I;16L", "I;16B", "F")
_TENSOR_KINDS = {kind.value: kind for kind in (Kind.TENSOR, Kind.IMAGE, Kind.VIDEO)}
_SMALL = 96 * 96  # pixels
NO_IMAGE = "It holds no image. Fill it in or filter it out."
FILES = (bytes, bytearray, memoryview, str, os.PathLike)


def gather(
    samples: Any, decoding: codecs.Decoding, layout: str | None, converts: bool, among_colour: bool = False
) -> tuple[list[Group], list[BadRow]]:
    """Group a caller's samples. `converts` says that the transform has a step that reads arrays as HWC.

    `among_colour` says that the column has colour images, even if these rows do not.
    """
    kind = None
    if isinstance(samples, list) and not among_colour and (joined := _joined(samples)) is not None:
        samples, kind = joined, _kind(samples[0])
    if isinstance(samples, torch.Tensor | np.ndarray) and samples.dtype != object and samples.ndim > 2:
        kind = kind or _kind(samples)
        layout = "HWC" if kind is Kind.PIL else layout
        batch = _tensor(samples)
        if batch.ndim == 3:
            batch = batch[:, None]
        elif is_channels_last(batch.shape[-3:], layout or (None if kind is Kind.ARRAY else "CHW"), converts):
            batch = batch.movedim(-1, -3)
        if 0 not in batch.shape:
            return [Group(np.arange(len(batch)), batch, Form(kind, batch.dtype, batch.shape[-3]))], []
    files: list[tuple[int, Any, codecs.Header]] = []
    images: list[tuple[int, torch.Tensor, Kind]] = []
    bad = []
    for row, sample in enumerate(samples):
        try:
            if isinstance(sample, FILES):
                data = read_file(sample) if isinstance(sample, str | os.PathLike) else sample
                files.append((row, data, codecs.read_header(data, decoding)))
            else:
                images.append((row, _image(sample, row, decoding.mode, layout, converts), _kind(sample)))
        except BadImage as error:
            bad.append(BadRow(row, str(error)))
    counts = {image.shape[-3] for _, image, _ in images} | ({decoding.channels} if files else set())
    if 1 in counts and (among_colour or max(counts) in (3, 4)):
        images = [(row, _grey_to_mode(image, decoding.channels), kind) for row, image, kind in images]
    groups = by_form(images)
    if files:
        rows, datas, headers = zip(*files, strict=True)
        groups.append(Group.of(Encoded(datas, np.array(headers), [None] * len(rows)), np.array(rows), decoding))
    return groups, bad


def _joined(samples: list[Any]) -> np.ndarray | torch.Tensor | None:
    """Small images that are alike, as one array. Copying them takes less time than describing each to a kernel."""
    first: Any = samples[0] if len(samples) > 1 else None
    if any(type(sample) is not type(first) for sample in samples):
        return None
    if type(first) is PIL.Image.Image and first.mode in ("L", "RGB") and 0 < first.height * first.width <= _SMALL:
        if all(sample.size == first.size and sample.mode == first.mode for sample in samples):
            pixels = np.frombuffer(bytearray().join(sample.tobytes() for sample in samples), np.uint8)
            return pixels.reshape(len(samples), first.height, first.width, -1)
    elif type(first) in (np.ndarray, torch.Tensor) and first.ndim in (2, 3) and 0 < first.nbytes <= 4 * _SMALL:
        if any(sample.shape != first.shape or sample.dtype != first.dtype for sample in samples):
            return None
        if isinstance(first, np.ndarray):
            return np.array(samples) if first.dtype.kind in "biuf" else None
        return torch.stack(samples) if all(sample.is_cpu for sample in samples) else None
    return None


def regroup(results: Group) -> list[Group]:
    """Group what user code returned. It is left as it is wherever it is not plainly an image or a clip."""
    batch = results.images
    if type(batch) in _TENSOR_KINDS and batch.ndim > 3 and batch.numel():
        return [Group(results.rows, _tensor(batch), Form(_kind(batch), batch.dtype, batch.shape[-3]))]
    images, others = [], []
    for row, value in zip(results.rows.tolist(), batch, strict=True):
        if isinstance(value, PIL.Image.Image) and value.mode in _PLAIN_MODES:
            images.append((row, _from_pil(value), Kind.PIL))
        elif isinstance(value, np.ndarray) and value.ndim in (2, 3) and value.dtype.kind in "biuf" and value.size:
            images.append((row, as_chw(value, converts=True), Kind.ARRAY))
        elif type(value) in _TENSOR_KINDS and value.ndim > 2 and value.numel():
            images.append((row, _tensor(value), _kind(value)))
        else:
            others.append((row, value))
    groups = by_form(images)
    if others:
        groups.append(Group(np.array([row for row, _ in others]), [value for _, value in others], None))
    return groups


def stack_tuples(results: Group) -> list[Group]:
    """If every row is a tuple of images that are alike, such as FiveCrop's, those as one tensor for each row."""
    stacks = []
    for row, value in zip(results.rows.tolist(), results.images, strict=True):
        members = regroup(Group(np.arange(len(value)), list(value), None)) if type(value) is tuple else []
        if len(members) != 1 or members[0].form is None or len({image.shape for image in members[0].images}) > 1:
            return []
        stacks.append((row, torch.stack(members[0].images), members[0].form.kind))
    return by_form(stacks)


def is_channels_last(shape: Sequence[int], layout: str | None, converts: bool) -> bool:
    """Whether a stored array of three axes is HWC."""
    first, last = 1 <= shape[0] <= 4, 1 <= shape[2] <= 4
    if layout == "HWC":  # Ray puts an axis before a grey image that it merges with colour ones
        return last or shape[0] != 1
    if layout == "CHW":
        return False
    if first == last and not converts:
        raise ValueError(f"An image of shape {tuple(shape)} could be HWC or CHW. Pass layout='HWC' or layout='CHW'.")
    return last or not first


def as_chw(array: np.ndarray | torch.Tensor, layout: str | None = None, converts: bool = False) -> torch.Tensor:
    """A stored array as a tensor with channels first, without a copy where torch allows."""
    image = _tensor(array)
    if image.ndim == 2:
        return image[None]
    if isinstance(array, ChannelsLast):
        return image.movedim(-1, -3)
    return image.movedim(-1, -3) if is_channels_last(image.shape[-3:], layout, converts) else image


def as_pixels(images: torch.Tensor | list[torch.Tensor]) -> Pixels:
    """Describe NCHW, or CHW tensors of one form, to a kernel."""
    if isinstance(images, torch.Tensor):
        images = _without_gaps(images)
        views = np.full((len(images), 6), view_of(images))
        views[:, ADDRESS] += np.arange(len(images)) * (images.stride(0) * images.itemsize)
    else:
        images = [_without_gaps(image) for image in images]
        views = np.array([view_of(image) for image in images], np.int64)
    first = images if isinstance(images, torch.Tensor) else images[0]
    return Pixels(views, first.shape[-3], first.dtype, images, first.device)


def view_of(image: torch.Tensor | np.ndarray) -> tuple[int, ...]:
    """An array is HWC uint8."""
    if isinstance(image, np.ndarray):
        height, width, channels = image.shape
        pixel = channels if image.flags.c_contiguous else image.strides[1]  # an axis of one has any stride
        return (
            image.ctypes.data,
            height,
            width,
            width * pixel if image.flags.c_contiguous else image.strides[0],
            pixel,
            1,
        )
    channel, row, pixel = image.stride()[-3:]
    return image.data_ptr(), *image.shape[-2:], row, pixel, channel


def _without_gaps(image: torch.Tensor) -> torch.Tensor:
    """Kernels read planes, or interleaved colours. They repeat a grey image's one channel only if it is a plane."""
    (channel, _, pixel), channels = image.stride()[-3:], image.shape[-3]
    image = image.resolve_neg()
    if pixel == 1 or (channel == 1 and 1 < channels <= pixel <= max(channels, 4)):
        return image
    return image.clone(memory_format=torch.contiguous_format)


def _image(sample: Any, row: int, mode: str, layout: str | None, converts: bool) -> torch.Tensor:
    if sample is None:
        raise BadImage(NO_IMAGE)
    if isinstance(sample, PIL.Image.Image):
        try:
            if sample.mode not in _PLAIN_MODES + _NUMBER_MODES:
                sample = sample.convert("L" if sample.mode == "1" else mode)
            image = _from_pil(sample)
        except OSError as error:  # Pillow reads a file only now
            file = getattr(sample, "filename", None) or "it"
            raise BadImage(f"Pillow cannot read {file} ({error}). Replace the file.") from error
    elif not isinstance(sample, np.ndarray | torch.Tensor):
        raise TypeError(
            f"Sample {row} is of type {type(sample).__name__}. "
            "Pass encoded bytes, a path, a PIL image, an array or a tensor."
        )
    elif sample.ndim < 2:
        raise BadImage(
            f"An array of shape {tuple(sample.shape)} is no image. Reshape it, or pass encoded data as bytes."
        )
    else:
        image = as_chw(sample, layout or (None if isinstance(sample, np.ndarray) else "CHW"), converts)
    if not image.numel():
        raise BadImage(f"It has no pixels: its shape is {tuple(image.shape)}. Filter it out.")
    return image


def _from_pil(image: PIL.Image.Image) -> torch.Tensor:
    return _tensor(pixels_of(image)).permute(2, 0, 1)


def pixels_of(image: Any) -> Any:
    """A PIL image or an array as an HWC array, or a tensor as CHW, laid out for `view_of`."""
    if isinstance(image, torch.Tensor):
        return _without_gaps(_tensor(image))
    if isinstance(image, np.ndarray):
        return np.ascontiguousarray(image)
    if image.mode == "RGB" and image.width * image.height:
        image.load()
        try:  # Pillow lends its own memory, four bytes to a pixel, if that is in one piece
            padded = pa.Array._import_from_c_capsule(*image.__arrow_c_array__()).buffers()[-1]
            return np.ndarray((image.height, image.width, 3), np.uint8, padded, 0, (4 * image.width, 4, 1))
        except ValueError:
            pass
    return np.atleast_3d(np.asarray(image))


def _grey_to_mode(image: torch.Tensor, channels: int) -> torch.Tensor:
    if image.shape[-3] != 1 or channels == 1:
        return image
    opaque = torch.full_like(image, 1 if image.is_floating_point() else torch.iinfo(image.dtype).max)
    return torch.cat([image, image, image, opaque][:channels], dim=-3)


def _tensor(value: np.ndarray | torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
    if not value.dtype.isnative or not value.flags.aligned or min(value.strides, default=0) < 0:
        value = np.array(value, value.dtype.newbyteorder("="), order="C")
    return torch.from_dlpack(value)  # unlike from_numpy, it takes read-only memory without a warning


def _kind(value: Any) -> Kind:
    if isinstance(value, torch.Tensor):
        if isinstance(value, tv_tensors.Mask | tv_tensors.BoundingBoxes | tv_tensors.KeyPoints):
            raise TypeError(f"A {type(value).__name__} would be changed like an image, which spoils it. Pass images.")
        return _TENSOR_KINDS.get(type(value), Kind.TENSOR)
    return Kind.ARRAY if isinstance(value, np.ndarray) else Kind.PIL
