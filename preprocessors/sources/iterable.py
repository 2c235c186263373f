"""Any iterable of rows, such as a generator or an IterableDataset."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from preprocessors.sources.base import SourceOptions, Stream
from preprocessors.sources.datasets import hugging_face
from preprocessors.sources.datasets.source import to_row
from preprocessors.storage.writing.rows import Row


class IterableStream(Stream):
    description = "an iterable"

    def __init__(self, location: Iterable[Any], options: SourceOptions) -> None:
        super().__init__(location, options)
        self.repeatable = not isinstance(location, Iterator)
        self.own_classes = hugging_face.class_names(location) if hugging_face.is_dataset(location) else None

    @classmethod
    def accepts(cls, location: Any) -> bool:
        return isinstance(location, Iterable) and not isinstance(location, Mapping | bytes)

    def rows(self, shard: None) -> Iterator[Row]:
        return (to_row(item, self.image_columns) for item in self.location)
