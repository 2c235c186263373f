"""Which files are images. Folders are listed by the same rule that files are decoded by."""

import contextlib
import functools
from typing import Any

from PIL import Image

# Raster formats with a signature, whose readers start no other program (EPS runs Ghostscript).
_BUILT_IN = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "DIB", "TIFF", "AVIF", "JPEG2000", "PPM", "QOI")
_MORE_JPEGS = {"mpo", "pjpeg"}
_FLOATS = {"pfm"}  # which the decoder refuses


def readers() -> dict[str, Any]:
    """Pillow's opener and signature test for each format, including those of plugins registered so far."""
    _load_plugins()
    return _readers_among(tuple(Image.OPEN))


def format_of(start: bytes) -> str | None:
    """The format of a file that begins with these bytes, if it is one that can be decoded."""
    start = start[:16].ljust(16)  # Some tests raise on fewer bytes.
    return next((name for name, (_, accepts) in readers().items() if accepts(start) is True), None)


def suffixes() -> frozenset[str]:
    """Those of the formats that can be decoded, in lower case and without the dot."""
    _load_plugins()
    return _suffixes_among(len(Image.OPEN), len(Image.EXTENSION))


@functools.cache
def _load_plugins() -> None:
    Image.init()
    # Ray's workers and the command line never run the user's own call to register it.
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


@functools.cache
def _readers_among(registered: tuple[str, ...]) -> dict[str, Any]:
    # Plugins go first, because AVIF's test also accepts some HEIC files.
    plugins = [name for name in registered if not Image.OPEN[name][0].__module__.startswith("PIL.")]
    return {name: Image.OPEN[name] for name in (*plugins, *_BUILT_IN) if name in registered and Image.OPEN[name][1]}


@functools.lru_cache(maxsize=1)
def _suffixes_among(formats: int, extensions: int) -> frozenset[str]:
    """The counts only key the cache: they grow when a plugin is registered."""
    known = readers()
    return frozenset({suffix[1:] for suffix, name in Image.EXTENSION.items() if name in known} - _FLOATS | _MORE_JPEGS)
