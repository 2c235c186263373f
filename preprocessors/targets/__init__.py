"""What follows an image through its transform: boxes, masks, keypoints, further images and users' own kinds."""

from preprocessors.targets.declarations import Boxes, Declaration, ExtraImage, KeyPoints, Mask
from preprocessors.targets.rules import AppliedStep, rule
from preprocessors.targets.sample import Sample
from preprocessors.targets.schema import Schema

__all__ = ["AppliedStep", "Boxes", "Declaration", "ExtraImage", "KeyPoints", "Mask", "Sample", "Schema", "rule"]
