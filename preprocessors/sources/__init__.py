"""Where rows come from. Each format is a module or a package here, and `open_source` chooses among them."""

from preprocessors.sources.base import Bundles, Source, SourceOptions, Stream, register
from preprocessors.sources.opening import open_source
from preprocessors.sources.shared.collation import Rows

__all__ = ["Bundles", "Rows", "Source", "SourceOptions", "Stream", "open_source", "register"]
