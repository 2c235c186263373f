"""The data loader: row order, prefetching and state."""

from preprocessors.loader.loader import Loader

__all__ = ["Loader"]
