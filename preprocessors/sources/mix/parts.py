"""Open the sources of a mix, and check that they fit together."""

import functools
from dataclasses import replace
from typing import Any, Generic, TypeVar

from preprocessors.sources.base import Format, SourceOptions
from preprocessors.sources.mix import Mix
from preprocessors.sources.opening import open_source
from preprocessors.sources.shared.classes import shared_classes
from preprocessors.storage.writing.rows import Row

Part = TypeVar("Part", bound=Format)


class Mixed(Format, Generic[Part]):
    description = "a mix"
    numbers_labels = True
    parts: list[Part]

    def __init__(self, location: Mix, options: SourceOptions) -> None:
        own = replace(options, index_bytes=options.index_bytes // len(location.sources))
        opened: list[Any] = [open_source(source, own) for source in location.sources]
        self.parts, self.weights, first = opened, location.weights, opened[0]
        if odd := [part for part in opened if dict(part.targets) != dict(first.targets)]:
            raise ValueError(
                f"The sources of the mix have different targets: {dict(first.targets)} and {dict(odd[0].targets)}. "
                "Give them the same ones, in the same formats."
            )
        declaring = next((part for part in opened if part.options.targets), first).options
        super().__init__(location, replace(options, targets=declaring.targets, exif=declaring.exif))
        self.classes = shared_classes([part.classes for part in opened], "The sources of the mix")
        self.image_columns = [name for name in first.image_columns if all(name in p.image_columns for p in opened)]
        self.targets, self.mode = first.targets, first.mode if len({part.mode for part in opened}) == 1 else "RGB"

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.column_names))

    def _completed(self, row: Row) -> Row:
        """With None for the columns that only other parts have."""
        return dict.fromkeys(self._names) | row
