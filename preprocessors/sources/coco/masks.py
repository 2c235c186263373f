"""Draw COCO's polygons and run lengths. pycocotools checks neither, so each is checked here first."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from preprocessors import codecs
from preprocessors.codecs.masks import _MOST_PLANES
from preprocessors.errors import BadImage
from preprocessors.storage.writing.target_cells import Drawing
from preprocessors.targets.base import Size

OVERLAP = 255
_COMPRESSED = re.compile(r"(?:[P-o]{0,6}+[0-O])*+")
_FARTHEST = 10  # times the image's longer side. pycocotools takes memory in proportion to an outline's length.

_Patch = tuple[tuple[slice, slice], np.ndarray]  # a part of the image, and the mask within it


def require_pycocotools() -> Any:
    try:
        from pycocotools import mask
    except ImportError as error:
        raise ImportError(
            "COCO's polygons need pycocotools. Run `pip install 'tvprep[coco]'`, or leave masks out of targets=."
        ) from error
    return mask


@dataclass(frozen=True)
class InstanceMasks(Drawing):
    """uint8 (N, H, W), of 0 and 1."""

    segmentations: Sequence[Any]

    def draw(self, size: Size, decoding: codecs.Decoding) -> np.ndarray:
        if len(self.segmentations) * size[0] * size[1] > _MOST_PLANES * decoding.max_pixels:
            raise BadImage(
                f"its {len(self.segmentations)} masks have over {_MOST_PLANES} times max_pixels. "
                "Raise that, or leave masks out of targets=."
            )
        masks = np.zeros((len(self.segmentations), *size), np.uint8)
        for mask, segmentation in zip(masks, self.segmentations, strict=True):
            place, inside = _patch(segmentation, size)
            mask[place] = inside
        return masks


@dataclass(frozen=True)
class SemanticMask(Drawing):
    """uint8 (H, W): 0 for the background, each instance's label, and `OVERLAP` where there are several."""

    segmentations: Sequence[Any]
    labels: Sequence[int]

    def draw(self, size: Size, decoding: codecs.Decoding) -> np.ndarray:
        mask = np.zeros(size, np.uint8)
        for segmentation, label in zip(self.segmentations, self.labels, strict=True):
            place, inside = _patch(segmentation, size)
            part = mask[place]
            part[inside] = np.where(part[inside], OVERLAP, label)
        return mask


def _patch(segmentation: Any, size: Size) -> _Patch:
    """Runs go down the columns. Only the columns that the instance touches are drawn and transposed."""
    height, runs = size[0], _runs(segmentation, size)
    ends = runs.cumsum()
    filled = np.flatnonzero(runs[1::2]) * 2 + 1
    if not len(filled):
        return (slice(0), slice(0)), np.zeros((0, 0), bool)
    left, right = (ends[filled[0]] - runs[filled[0]]) // height, -(-ends[filled[-1]] // height)
    lengths = np.diff(ends.clip(left * height, right * height), prepend=left * height)
    return (slice(None), slice(left, right)), np.repeat(np.arange(len(runs)) % 2 == 1, lengths).reshape(-1, height).T


def _runs(segmentation: Any, size: Size) -> np.ndarray:
    """The lengths of the runs, outside and inside in turn."""
    area = size[0] * size[1]
    if not isinstance(segmentation, dict):
        polygons = _polygons(segmentation or [], size)
        if not polygons:
            return np.array([area])
        tools = require_pycocotools()
        return _expanded(tools.merge(tools.frPyObjects(polygons, *size))["counts"])
    if _floats(own := segmentation.get("size")).tolist() != list(size):
        raise BadImage(f"a run-length mask has the size {own!r:.40}, and its image has {list(size)}. Make them agree.")
    counts = segmentation.get("counts")
    runs = _expanded(counts) if isinstance(counts, str | bytes) else _floats(counts)
    if runs.ndim != 1 or not ((runs >= 0) & (runs <= area) & (runs % 1 == 0)).all() or runs.astype(int).sum() != area:
        raise BadImage(f"the counts of a run-length mask do not add up to its {area} pixels. Export it again.")
    return runs.astype(np.int64)


def _polygons(segmentation: Any, size: Size) -> list[list[float]]:
    if not isinstance(segmentation, list):
        raise BadImage(f"a segmentation is {segmentation!r:.40}. It must be a list of polygons, or run lengths.")
    is_bare = bool(segmentation) and not isinstance(segmentation[0], list)
    polygons = list(map(_floats, [segmentation] if is_bare else segmentation))
    for polygon in polygons:
        if polygon.ndim != 1 or len(polygon) % 2 or not (np.abs(polygon) <= _FARTHEST * max(size)).all():
            raise BadImage("a polygon is not a flat list of x and y, or has a point far off the image. Correct it.")
    return [polygon.tolist() for polygon in polygons if len(polygon) >= 6]  # Fewer than three points cover nothing.


def _floats(values: Any) -> np.ndarray:
    """Some tools write numbers as text."""
    try:
        return np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise BadImage(f"a segmentation has {values!r:.40} in place of numbers. Export it again.") from None


def _expanded(counts: str | bytes) -> np.ndarray:
    """Each letter holds five bits of a signed number. From the fourth on, numbers add to the last but one."""
    text = counts.decode("latin-1") if isinstance(counts, bytes) else counts
    if not text or not _COMPRESSED.fullmatch(text):
        raise BadImage("the counts of a run-length mask are damaged. Export it again.")
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(codes < 32)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts - lengths + 1
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(firsts, lengths)), firsts)
    runs -= (codes[lasts] >> 4) << 5 * lengths
    for start in (1, 2):
        runs[start::2] = runs[start::2].cumsum()
    return runs
