"""Any iterable of rows, such as a generator or an IterableDataset."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from preprocessors.errors import BadImage
from preprocessors.sources.base import SourceOptions, Stream
from preprocessors.sources.datasets import hugging_face
from preprocessors.sources.datasets.item_forms import OWN_KEYS, form_of
from preprocessors.sources.datasets.source import to_row
from preprocessors.sources.shared.epoch_teller import EpochTeller
from preprocessors.storage.writing.rows import Row


class IterableStream(Stream):
    description = "an iterable"

    def __init__(self, location: Iterable[Any], options: SourceOptions) -> None:
        super().__init__(location, options)
        self.repeatable = not isinstance(location, Iterator)
        self.runs_user_code = self.repeatable and isinstance(location, IterableDataset)  # which expects to be forked
        self._teller = EpochTeller(location)
        self._form: Any = None
        self.own_classes = hugging_face.class_names(location) if hugging_face.is_dataset(location) else None

    @classmethod
    def accepts(cls, location: Any) -> bool:
        return isinstance(location, Iterable) and not isinstance(location, Mapping | bytes)

    def rows(self, shard: None) -> Iterator[Row | BadImage]:
        for item in self.location:
            try:
                row: Row | BadImage = to_row(item, self.image_columns)
                self._form = self._form or form_of(item, self.image_columns)
            except BadImage as error:
                row = error
            yield row

    @functools.cached_property
    def item_form(self) -> Any:
        return self.without_trace(lambda: self._form if self._first_rows() else OWN_KEYS)

    def announce(self, epoch: int, order: int | None) -> None:
        self._teller.tell(epoch)
        if self._teller.is_heard and self.repeatable:
            self._begun = None
