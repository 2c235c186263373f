"""The files of PIL images whose pixels nobody has asked for yet, so that our decoders can take them."""

import contextlib
import functools
import io
import os
import weakref
from contextvars import ContextVar
from typing import Any

from PIL import Image, JpegImagePlugin

from preprocessors import codecs
from preprocessors.codecs import png
from preprocessors.codecs.jpeg import segments
from preprocessors.errors import BadImage

_FILE = "_tvprep_file"  # the attribute of a converted image that has its file in place of pixels
_deferring: ContextVar[bool] = ContextVar("deferring", default=False)


def file_of(image: Any, decoding: codecs.Decoding) -> bytes | None:
    """A file that we decode to the pixels that Pillow would give `image`, if it has not been loaded."""
    if not isinstance(image, Image.Image):
        return None
    data = _unread_bytes(image) if "_im" in vars(image) else vars(image).get(_FILE)
    return data and as_pillow_reads(data, decoding)


def as_pillow_reads(data: bytes, decoding: codecs.Decoding) -> bytes | None:
    """The file without an EXIF orientation, which Pillow ignores. None if we would still decode it otherwise."""
    with contextlib.suppress(BadImage):
        if _is_whole(data) and not codecs.is_wide(data, decoding):
            if codecs.read_header(data, decoding).orientation == 1:
                return data
            if not data.startswith(png.SIGNATURE):
                return segments.without_orientation(data)
    return None


class deferring_conversions:  # a class, since it is entered for each row and a generator takes five times as long
    """In this block, `Image.open(jpeg).convert("RGB")` decodes only when its result's pixels are used."""

    def __enter__(self) -> None:
        _install_hooks()
        self._token = _deferring.set(True)

    def __exit__(self, *_: object) -> None:
        _deferring.reset(self._token)


def _is_whole(data: bytes) -> bool:
    """A cut file is left to Pillow: the dataset may catch its error, or have told it to read what there is."""
    if data.startswith(png.SIGNATURE):
        return data.endswith(b"IEND\xaeB`\x82")
    is_jpeg = data.startswith(b"\xff\xd8")
    return is_jpeg and (data.endswith(b"\xff\xd9") or data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda"))


def _unread_bytes(image: Any) -> bytes | None:
    if image.format not in ("JPEG", "MPO", "PNG") or not (getattr(image, "tile", None) and image.fp):
        return None
    if image.decoderconfig or image.tell() or image.fp.closed:  # as after `draft`, `seek` and `with open(...)`
        return None
    file = image.fp
    if image._exclusive_fp:  # Loading would have closed it. The dataset may keep the image, so not before that goes.
        weakref.finalize(image, file.close)
    if type(file) is io.BufferedReader and type(file.raw) is io.FileIO:
        return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)  # which saves joining two buffers
    file.seek(0)
    return file.read()


def _convert(image: Any, mode: str | None = None, *arguments: Any, **options: Any) -> Image.Image:
    is_plain = image.mode in ("L", "RGB") and mode in (image.mode, "RGB") and not (arguments or options)
    if not (_deferring.get() and is_plain and (data := _unread_bytes(image)) and _is_whole(data)):
        return Image.Image.convert(image, mode, *arguments, **options)
    if image.format == "JPEG":  # It counts as loaded from now on, so its pixels must outlive its file.
        if image._exclusive_fp:
            image.fp.close()
        image.fp, image.tile = None, []
        _defer(image, data)
    converted = Image.Image()
    vars(converted).update({"_mode": mode, "_size": image.size, "info": image.info.copy()})
    return _defer(converted, data)


def _defer(image: Image.Image, data: bytes) -> Image.Image:
    vars(image)[_FILE] = data
    del image._im
    return image


class _Pixels:
    """Stands in for `Image._im`, through which Pillow reaches all pixels, on images that lack that attribute."""

    def __get__(self, image: Any, kind: type) -> Any:
        if image is None:
            return self
        stored = Image.open(io.BytesIO(vars(image)[_FILE]), formats=["JPEG"])
        stored.load()
        image._im = (stored if stored.mode == image.mode else stored.convert(image.mode)).im
        del vars(image)[_FILE]
        return image._im


@functools.cache
def _install_hooks() -> None:
    if "_im" in vars(Image.Image()):
        Image.Image._im = _Pixels()  # type: ignore[assignment]
        JpegImagePlugin.JpegImageFile.convert = _convert  # type: ignore[method-assign, assignment]
