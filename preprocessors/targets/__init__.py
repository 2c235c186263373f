"""What follows an image through its transform: boxes, masks, keypoints, further images and users' own kinds.

Each kind has two classes, and no code outside this folder asks which kind it has:

- a `TargetSpec` describes a column. It reads, collates, pads and stores that column's cells.
- a `Target` is one row's value. It follows ops, goes back through them, and draws itself.
"""

from preprocessors.targets.declarations import Boxes, Declaration, ExtraImage, KeyPoints, Mask, Targets, specs_of
from preprocessors.targets.rules import AppliedStep, rule
from preprocessors.targets.sample import Sample
from preprocessors.targets.schema import Schema

__all__ = [
    "AppliedStep",
    "Boxes",
    "Declaration",
    "ExtraImage",
    "KeyPoints",
    "Mask",
    "Sample",
    "Schema",
    "Targets",
    "rule",
    "specs_of",
]
