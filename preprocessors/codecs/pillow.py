"""Everything that goes through Pillow: other formats, and unusual JPEGs.

Only listed formats and those of registered plugins are opened, so no file can start an external program. `max_pixels`
replaces Pillow's own limit for these decodes alone, for which its check and its AVIF decoder are wrapped.
"""

import contextlib
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from preprocessors.codecs import formats, png, tiff
from preprocessors.codecs.memory import reserve
from preprocessors.codecs.options import Bytes, Decoding, Header
from preprocessors.codecs.orientation import INVERSE, turn
from preprocessors.errors import BadImage

REPLACE = "Fetch the file again, or remove it."
CUT_OFF = f"The image data ends early: the file is cut off or damaged. {REPLACE}"

_PIXEL_BYTES = 16  # at the peak: Pillow's image, its conversion, their bytes and the array
_PNG_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp")  # of text chunks
# The start of a JPEG frame header that Pillow refuses without saying why.
_RARE_JPEGS = {
    rb"\xff[\xc1\xc2]\x00[\x0b\x11\x14]\x0c": "has 12 bits to a sample",
    rb"\xff[\xc0-\xc2]\x00[\x0b\x11\x14]\x08\x00\x00": "states its height in a DNL marker",
}
_reading: ContextVar[Decoding | None] = ContextVar("reading", default=None)  # while this thread is in `opened`


def read_header(data: Bytes, options: Decoding) -> Header:
    with opened(data, options) as (_, header):
        return header


def decode(data: Bytes, options: Decoding) -> tuple[np.ndarray, Header]:
    """HWC uint8 pixels as the file stores them, not yet upright."""
    with opened(data, options) as (image, header):
        return load(image, header, functools.partial(_convert, mode=options.mode)), header


def load(image: Any, header: Header, to_array: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    """Decode what `opened` gave, within its block. The pixels are as the file stores them."""
    file = image.fp
    file.ran_out = False
    reserve(header.height * header.width * _PIXEL_BYTES)
    image.load()
    # JPEG 2000's reader stops at the file's length whether or not the data is complete.
    cut_off = not file.getvalue().endswith(b"\xff\xd9") if image.format == "JPEG2000" else file.ran_out
    if cut_off and ImageFile.LOAD_TRUNCATED_IMAGES:
        raise BadImage(CUT_OFF)
    pixels = to_array(image)
    if image.format == "TIFF":  # the one format that Pillow turns while loading
        pixels = turn(pixels, INVERSE[header.orientation])
    if pixels.shape[:2] != header[:2]:
        raise BadImage(f"The pixels do not have the size that the header states. {REPLACE}")
    return pixels


def white_of(image: Any) -> int:
    """The largest value of a grey image of over 8 bits. Pillow stretches all but TIFF's 12 to 16."""
    return 4095 if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,) else 65535


def in_mode(pixels: np.ndarray, options: Decoding) -> np.ndarray:
    """From uint8 HWC pixels that are grey or RGB, with or without alpha."""
    if pixels.shape[2] == options.channels:
        return pixels
    return _convert(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), options.mode)


class _File(io.BytesIO):
    """Notices reads past the end, which Pillow hides once any code has set LOAD_TRUNCATED_IMAGES."""

    ran_out = False

    def __init__(self, data: Bytes) -> None:
        super().__init__(bytes(data))
        self._length = len(self.getvalue())

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        self.ran_out |= not chunk and self.tell() >= self._length  # at the end, Pillow may ask for 0 bytes
        return chunk


class _AvifDecoder:
    """From Pillow 13.1, a frame is decoded under a limit that comes from Pillow's global one. This one has ours."""

    def __init__(self, decoder: Any, max_pixels: int) -> None:
        self._decoder, self._limit = decoder, int(min(max_pixels, 2**31 - 1))

    def get_frame(self, frame: int, *pillows_limit: int) -> Any:
        return self._decoder.get_frame(frame, self._limit) if pillows_limit else self._decoder.get_frame(frame)


@functools.cache
def _install_size_check() -> None:
    Image._decompression_bomb_check = functools.partial(_check_size, Image._decompression_bomb_check)


def _check_size(pillows_check: Callable[..., None], size: tuple[int, int], **settings: Any) -> None:
    """Some readers call Pillow's check before they allocate. Its limit is global, and ours is for one call."""
    if options := _reading.get():
        options.check_size(size[1], size[0])
    else:
        pillows_check(size, **settings)


@contextlib.contextmanager
def opened(source: Bytes, options: Decoding) -> Iterator[tuple[Any, Header]]:
    """Like `Image.open`, but under our pixel limit, and with every failure a `BadImage`."""
    file = _File(source)
    data = file.getvalue()
    _install_size_check()
    name = formats.format_of(data)
    if name is None:
        raise BadImage(_describe(data))
    token = _reading.set(options)
    try:
        if name == "TIFF":
            tiff.check_is_one_picture(data, options.mode)
        with formats.readers()[name][0](file, "") as image:
            options.check_size(image.height, image.width)
            if type(image).__module__ == "PIL.AvifImagePlugin":
                image._decoder = _AvifDecoder(image._decoder, options.max_pixels)
            if image.mode == "F" or (image.mode == "I" and name == "TIFF"):
                raise BadImage(
                    f"This {name} image holds floats or signed or 32-bit integers, which have no fixed range. "
                    "Read it yourself and pass it as an array."
                )
            orientation = _orientation(image, data)
            width, height = image.size
            if name == "TIFF" and orientation >= 5:
                height, width = width, height
            yield image, Header(height, width, orientation)
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise a dozen types on damaged files
        for pattern, cause in _RARE_JPEGS.items():
            if name == "JPEG" and re.search(pattern, data):
                raise BadImage(f"This JPEG {cause}, which is not supported. Convert it, or remove it.") from error
        raise BadImage(
            f"This {name} file is cut off, damaged or of an unsupported kind ({error}). {REPLACE}"
        ) from error
    finally:
        _reading.reset(token)


def _describe(data: bytes) -> str:
    if not data:
        return f"The file is empty. {REPLACE}"
    start = data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if start.startswith(b"<"):
        return f"The file is an HTML or XML page, not an image; a download may have failed. {REPLACE}"
    if start.startswith(b"version https://git-lfs"):
        return "The file is a Git LFS pointer, not an image. Run `git lfs pull`."
    return (
        f"The file starts with {data[:12]!r}, which is none of {', '.join(formats.readers())}. "
        "Convert it, or register a Pillow plugin for it in every process."
    )


def _orientation(image: Image.Image, data: bytes) -> int:
    # A PNG's own `getexif` decodes all the pixels, in case the tag comes after them.
    if image.format == "PNG" and _has_late_metadata(data):
        image = type(image)(io.BytesIO(data))  # type: ignore[call-arg]
        image.load()
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # damaged metadata does not spoil the pixels
        return 1
    return int(value) if value in INVERSE else 1


def _has_late_metadata(data: bytes) -> bool:
    """Whether a PNG's chunks after its pixels may hold an orientation."""
    late = itertools.dropwhile(lambda chunk: chunk[0] != b"IDAT", png.chunks(data))
    return any(kind == b"eXIf" or bytes(body[:32]).startswith(_PNG_KEYWORDS) for kind, body in late)


def _convert(image: Image.Image, mode: str) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        samples, white = np.asarray(image).astype(np.uint32), white_of(image)
        transparent = image.info.get("transparency")
        image = Image.fromarray(((samples * 255 + white // 2) // white).astype(np.uint8))
        if transparent is not None:
            image.putalpha(Image.fromarray(samples != transparent))
    if mode != "RGBA":
        image.info.pop("transparency", None)  # `convert` warns when it has to drop it
    return np.array(image if image.mode == mode else image.convert(mode)).reshape(image.height, image.width, -1)
