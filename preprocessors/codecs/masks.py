"""Masks and other maps as bytes: any file that Pillow reads, or our run-length form, which decodes far faster.

The run-length form is `_HEAD`, then the uint32 length of each run of equal values in C order, then each one's value.
All is little-endian.
"""

import math
import struct
from dataclasses import replace

import numpy as np
import PIL.Image

from preprocessors.codecs import pillow
from preprocessors.codecs.high_bit_depth import decode_wide, is_wide
from preprocessors.codecs.options import Bytes, Decoding
from preprocessors.errors import BadImage
from preprocessors.jit import kernel

_MAGIC = b"\x89RUNS1"
_HEAD = struct.Struct("<6scBiII4x")  # magic, NumPy's kind and item size, planes (-1 for two axes), height, width
_KINDS = {b"b": (1,), b"u": (1, 2, 4, 8), b"i": (1, 2, 4, 8), b"f": (2, 4, 8)}
_MOST_PLANES = 32  # of the largest picture, or proportionally more of a smaller one
_DAMAGED = "The mask's run-length data is damaged. Pack it again."


def encode_mask(mask: np.ndarray) -> bytes:
    """`mask` is (H, W) or (N, H, W)."""
    flat = np.ascontiguousarray(mask, mask.dtype.newbyteorder("<")).reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")
    changes = np.ones(len(flat), bool)
    np.not_equal(bits[1:], bits[:-1], out=changes[1:])
    changes[:: 2**31] = True
    starts = changes.nonzero()[0]
    planes = len(mask) if mask.ndim == 3 else -1
    head = _HEAD.pack(_MAGIC, flat.dtype.kind.encode(), flat.itemsize, planes, *mask.shape[-2:])
    return head + np.diff(starts, append=len(flat)).astype("<u4").tobytes() + flat[starts].tobytes()


def mask_shape(data: Bytes, options: Decoding) -> tuple[int, ...]:
    """Without decoding. Of an image file, only the height and width."""
    if bytes(data[: len(_MAGIC)]) != _MAGIC:
        return tuple(pillow.read_header(data, options)[:2])
    return _parse(data, options)[0]


def decode_mask(data: Bytes, options: Decoding = Decoding(), planes: np.ndarray | None = None) -> np.ndarray:  # noqa: B008
    """The stored values, so a palette's indices and not its colours. A colour image is CHW. `planes` picks some."""
    if bytes(data[: len(_MAGIC)]) != _MAGIC:
        as_stored = replace(options, mode="RGBA", exif=False)  # so that no band is dropped
        with pillow.opened(data, as_stored) as (image, header):
            if image.mode in ("RGB", "RGBA") and is_wide(data, as_stored):  # Pillow would keep only the high bytes
                return _channels_first(decode_wide(data, as_stored)[..., : len(image.mode)])
            return _channels_first(pillow.load(image, header, _numbers))
    shape, lengths, values = _parse(data, options)
    ends = lengths.cumsum(dtype=np.int64)
    if (ends[-1] if len(ends) else 0) != math.prod(shape) or (
        values.dtype == bool and values.view("u1").max(initial=0) > 1
    ):
        raise BadImage(_DAMAGED)
    picked = np.arange(math.prod(shape[:-2]))[slice(None) if planes is None else planes]
    bits, area = f"u{values.itemsize}", shape[-2] * shape[-1]
    out = np.empty((len(picked), area), bits)
    _fill(ends, values.view(bits).copy(), ends.searchsorted(picked * area, "right"), picked * area, out)
    return out.view(values.dtype).reshape(shape if len(shape) == 2 else (len(picked), *shape[1:]))


def values_of(image: PIL.Image.Image) -> np.ndarray:
    """As `decode_mask` gives them."""
    return _channels_first(_numbers(image))


def _numbers(image: PIL.Image.Image) -> np.ndarray:
    return np.atleast_3d(np.array(image, {"1": np.uint8, "I;16B": np.uint16}.get(image.mode)))


def _channels_first(values: np.ndarray) -> np.ndarray:
    return values[..., 0] if values.shape[2] == 1 else np.moveaxis(values, 2, 0)


def _parse(data: Bytes, options: Decoding) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
    if len(data) < _HEAD.size:
        raise BadImage(_DAMAGED)
    _, kind, itemsize, planes, height, width = _HEAD.unpack(bytes(data[: _HEAD.size]))
    runs, left_over = divmod(len(data) - _HEAD.size, 4 + itemsize)
    if itemsize not in _KINDS.get(kind, ()) or planes < -1 or left_over or not height * width:
        raise BadImage(_DAMAGED)
    options.check_size(height, width)
    if planes * height * width > _MOST_PLANES * options.max_pixels:
        raise BadImage(f"It has {planes} masks of {height}×{width}, over {_MOST_PLANES} times max_pixels. Raise that.")
    lengths = np.frombuffer(data, "<u4", runs, _HEAD.size)
    values = np.frombuffer(data, f"<{kind.decode()}{itemsize}", runs, _HEAD.size + 4 * runs)
    return (height, width) if planes < 0 else (planes, height, width), lengths, values


@kernel
def _fill(ends: np.ndarray, values: np.ndarray, runs: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """Each plane of `out` begins at its element of `starts`, which lies in its run of `runs`."""
    for plane in range(len(out)):
        run, at = runs[plane], 0
        while at < out.shape[1]:
            end, value = min(ends[run] - starts[plane], out.shape[1]), values[run]
            for i in range(np.uint64(at), np.uint64(end)):
                out[plane, i] = value
            run, at = run + 1, end
