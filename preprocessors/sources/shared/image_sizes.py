"""The sizes of a source's images, from their headers."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from preprocessors import codecs, files
from preprocessors.codecs import jpeg
from preprocessors.images import Encoded, Pixels
from preprocessors.pipeline.rows.samples import gather
from preprocessors.sources.shared.collation import Rows
from preprocessors.storage.options import SourceOptions

_THREADS = 8  # They mostly wait for a disk or a store.
_ROWS_TO_A_READ = 32
_START_BYTES = 32 << 10


def all_sizes(sizes_in: Callable[[range], np.ndarray], starts: np.ndarray, count: int) -> np.ndarray:
    shards = itertools.starmap(range, itertools.pairwise(np.union1d(starts, [0, count]).tolist()))
    with ThreadPoolExecutor(_THREADS) as threads:
        sizes = np.concatenate([np.zeros((0, 2)), *threads.map(sizes_in, shards)], dtype=np.int32, casting="unsafe")
    sizes.flags.writeable = False
    return sizes


def sizes_by_reading(
    read: Callable[[np.ndarray], Rows], rows: range | np.ndarray, options: SourceOptions
) -> np.ndarray:
    sizes = np.zeros((len(rows), 2), np.int32)
    for start in range(0, len(rows), _ROWS_TO_A_READ):
        some = read(np.array(rows[start : start + _ROWS_TO_A_READ]))
        if len(some.kept):
            sizes[start + some.kept] = _sizes_of(next(iter(some.images.values())), options)
    return sizes


def _sizes_of(images: Any, options: SourceOptions) -> Any:
    if isinstance(images, Encoded):
        return codecs.upright_sizes(images.headers, options.decoding)
    return images.sizes if isinstance(images, Pixels) else [_size_of(cell, options) for cell in images]


def _size_of(cell: Any, options: SourceOptions) -> Any:
    if isinstance(cell, Image.Image):
        return cell.height, cell.width
    groups, bad = gather([cell], options.decoding, options.layout, converts=True)
    if bad:
        return 0, 0
    images = groups[0].images
    return _sizes_of(images, options)[0] if isinstance(images, Encoded) else images[0].shape[-2:]


def sizes_of_files(paths: list[str], read: Callable[[np.ndarray], Rows], rows: range, options: SourceOptions) -> Any:
    """Most JPEGs say it in their first bytes. Other files may have their orientation anywhere."""
    headers = np.array([_jpeg_header(path) for path in paths], np.int64).reshape(-1, 3)
    sizes, others = codecs.upright_sizes(headers, options.decoding), np.flatnonzero(headers[:, 2] == 0)
    sizes[others] = sizes_by_reading(read, rows.start + others, options)
    return sizes


def _jpeg_header(path: str) -> tuple[int, ...]:
    try:
        start = files.read_start(path, _START_BYTES)
    except (OSError, ValueError):  # Reading all of it will say whose fault that is.
        return 0, 0, 0
    return jpeg.parse_header(jpeg.as_array(start))[:3]
