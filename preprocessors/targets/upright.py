"""Targets of a picture that its EXIF tag turns may refer to the stored frame or to the upright one."""

import numpy as np

from preprocessors.codecs import Header
from preprocessors.codecs.orientation import STEPS
from preprocessors.errors import BadImage
from preprocessors.ops.geometry import Flip
from preprocessors.ops.matrices import stretching
from preprocessors.targets.base import Move, Size
from preprocessors.targets.rasters import PairedImage
from preprocessors.targets.rules import AppliedStep, find_rule, is_custom
from preprocessors.targets.sample import Sample, in_column


def stand_upright(sample: Sample, header: Header, exif: bool | None, stated: Size | None = None) -> None:
    """Put the targets in the frame in which the image is decoded, and check their sizes.

    `stated` is a size that the annotations give for the image. `exif` is as the user passed it.
    """
    stored, orientation = (header.height, header.width), 1 if exif is False else header.orientation
    upright = stored[::-1] if STEPS[orientation][2] else stored
    if stated and stated not in (stored, upright):
        raise BadImage("It is annotated as {}×{}, and the image is {}×{}. Make them agree.".format(*stated, *upright))
    placed = [target for target in sample.followers.values() if not isinstance(target, PairedImage)]
    if orientation != 1 and placed:
        sizes = [stated, *(target.stated_size for target in placed)]
        said = next((tuple(size) for size in sizes if size), None) if stored != upright else None
        if said == stored:
            sample.fit(stored)
            return _turn(sample, orientation)
        if said is None and exif is None:
            raise BadImage(
                f"Its EXIF tag turns the image (orientation {orientation}), and no size says which frame its targets "
                "are in. Pass exif=True if they were drawn on the upright picture, or exif=False if on the stored one."
            )
    sample.fit(upright)


def _turn(sample: Sample, orientation: int) -> None:
    """The orientation swaps the axes."""
    size, axes = sample.size, [axis for axis in (0, 1) if STEPS[orientation][axis]]
    flipped = np.array([STEPS[orientation][:2]])
    for name, target in sample.followers.items():
        with in_column(name):
            if is_custom(target.kind):
                matrix = stretching(1 - 2 * flipped, flipped * size)[0, [1, 0, 2]]
                if (function := find_rule(target.kind, None, True)) is None:
                    raise BadImage("it has to be turned upright, and has no rule for a matrix. Pass exif=False.")
                target.assign(function(target.value(size), AppliedStep("EXIF", None, {}, size, size[::-1], matrix)))
            elif not isinstance(target, PairedImage):
                for axis in axes:
                    target.follow(Move.of(Flip(axis, 1.0), size, [1]))
                target.transpose(size)
    sample.size = size[::-1]
