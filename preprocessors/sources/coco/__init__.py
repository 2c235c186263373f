"""COCO annotations, as a file or as torchvision's dataset."""

from preprocessors.sources.coco.source import CocoSource

__all__ = ["CocoSource"]
