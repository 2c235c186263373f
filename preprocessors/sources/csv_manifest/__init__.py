"""A CSV manifest of files, labels and other values."""

from preprocessors.sources.csv_manifest.source import CsvManifest

__all__ = ["CsvManifest"]
