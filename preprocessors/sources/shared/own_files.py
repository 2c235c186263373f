"""Find the file that a dataset's image was decoded from, so that a JPEG is not stored as a far larger PNG."""

import contextlib
import functools
import io
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from preprocessors import codecs
from preprocessors.codecs import pillow
from preprocessors.errors import BadImage
from preprocessors.files import read_file
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.pictures import changes_pixels, to_pillow
from preprocessors.storage.writing.rows import NumberedRows, Row


class Opened(NamedTuple):
    image: Image.Image
    file: str | bytes  # its path, or its bytes


_opened: ContextVar[list[Opened] | None] = ContextVar("opened", default=None)


def with_opened_files(rows: NumberedRows) -> Iterator[tuple[tuple[int, Row | BadImage], list[Opened]]]:
    """Each, with the files that Pillow opened to make it. After `convert`, an image no longer knows its own."""
    _install_hook()
    while True:
        opened: list[Opened] = []
        token = _opened.set(opened)
        try:
            numbered = next(rows, None)
        finally:
            _opened.reset(token)
        if numbered is None:
            return
        yield numbered, opened


def own_file(image: Any, opened: list[Opened], options: PackOptions) -> bytes | None:
    """The bytes of a file that readers will decode to exactly `image`, if one of `opened` or its own is that."""
    if isinstance(image, Image.Image) and (path := getattr(image, "filename", "")):
        opened = [Opened(image, path)]
    if opened and isinstance(image, np.ndarray):
        with contextlib.suppress(TypeError, ValueError):  # which the writer reports
            image = to_pillow(image, options.layout)
    if not isinstance(image, Image.Image) or changes_pixels(options, image.height, image.width):
        return None
    for other, file in opened if image.mode in ("L", "RGB", "RGBA") else ():
        if sorted(other.size) == sorted(image.size):
            with contextlib.suppress(BadImage):
                if _decodes_to(data := file if isinstance(file, bytes) else read_file(file), image, options):
                    return data
    return None


def _decodes_to(data: bytes, image: Image.Image, options: PackOptions) -> bool:
    decoding = codecs.Decoding(image.mode, max_pixels=options.max_pixels)
    with pillow.opened(data, decoding) as (stored, header):
        # A reader that asks for another mode must not get back the colours or the alpha that the dataset dropped.
        holds_no_more = stored.mode == image.mode or (image.mode != "L" and not stored.has_transparency_data)
    frame_is_plain = header.orientation == 1 or (options.decoding.exif and not options.targets)
    if not (holds_no_more and frame_is_plain) or codecs.is_wide(data, decoding):
        return False
    return np.array_equal(codecs.decode(data, decoding), np.atleast_3d(np.asarray(image)))


@functools.cache
def _install_hook() -> None:
    pillows_init = ImageFile.ImageFile.__init__

    @functools.wraps(pillows_init)
    def init(image: Any, *arguments: Any, **options: Any) -> None:
        pillows_init(image, *arguments, **options)
        if (opened := _opened.get()) is not None:
            in_memory = isinstance(image.fp, io.BytesIO)
            file = image.fp.getvalue() if in_memory else image.filename or getattr(image.fp, "name", None)
            if isinstance(file, bytes if in_memory else str):
                opened.append(Opened(image, file))

    ImageFile.ImageFile.__init__ = init  # type: ignore[method-assign, assignment]
