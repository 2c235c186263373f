"""Lower a transform, fuse it, draw for each row, and run."""

from preprocessors.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
