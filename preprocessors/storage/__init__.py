"""The packed format: its definition, its writer, and the mapping and caching of its shards."""

from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.reading.inspection import describe, verify

__all__ = ["DatasetError", "describe", "verify"]
