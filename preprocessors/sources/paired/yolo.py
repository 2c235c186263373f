"""YOLO's label files: a line for each box, with its class, and its centre and size as fractions of the image's."""

import re

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.sources.shared.classes import LARGEST_LABEL
from preprocessors.targets import Boxes
from preprocessors.targets.base import Size

_NUMBER = r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?"
_LINE = re.compile(rf"\s*\S+?([\s,;]+{_NUMBER}){{3}}([ \t,;]+[-+.\d]|[ \t,;]*$)", re.MULTILINE)
_SLACK = 0.01  # Tools round, and let boxes overhang a little.


def is_labels(text: str) -> bool:
    """Whether it opens with a line of numbers, well formed or not, as no caption does."""
    return bool(_LINE.match(text.lstrip()[:200]))


def parse(text: str, file: str, classes: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and the boxes as they are written."""
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        if values := line.split():
            try:
                rows.append(_box(values, classes))
            except BadImage as error:
                raise BadImage(f"Line {number} of {file} is {line.strip()[:80]!r}, {error}") from None
    table = np.array(rows, np.float64).reshape(-1, 5)
    return table[:, 0].astype(np.int64), table[:, 1:]


def as_declared(boxes: np.ndarray, declared: Boxes, size: Size) -> np.ndarray:
    boxes = boxes if declared.normalized else boxes * (*size[::-1], *size[::-1])
    return F.convert_bounding_box_format(torch.from_numpy(boxes), "CXCYWH", declared.format).numpy().astype(np.float32)


def _box(values: list[str], classes: int | None) -> list[float]:
    try:
        label, *box = map(float, values)
    except ValueError:
        raise BadImage(
            "which is not numbers with spaces between them, as in '3 0.5 0.5 0.2 0.1'. Correct it."
        ) from None
    if len(box) != 4:
        raise BadImage(
            f"which has {len(values)} values, not a class, x, y, width and height. "
            "Correct it, or export polygons and keypoints in COCO's format."
        )
    limit = LARGEST_LABEL if classes is None else classes - 1
    if not (label.is_integer() and 0 <= label <= limit):
        raise BadImage(f"whose class is no whole number from 0 to {limit:,}. Correct it.")
    if not all(-_SLACK <= value <= 1 + _SLACK for value in box) or min(box[2:]) < 0:
        raise BadImage("whose box is not in fractions from 0 to 1. Divide pixels by the image's width and height.")
    return [label, *box]
