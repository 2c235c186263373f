"""An indexable dataset as a source."""

import bisect
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision.tv_tensors import Mask

from preprocessors.sources.base import Source, SourceOptions
from preprocessors.sources.datasets import hugging_face, torchvision_datasets
from preprocessors.sources.shared.checking import NotARow, is_mask
from preprocessors.sources.shared.classes import Relabeller
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.writing.rows import Row
from preprocessors.targets.nesting import image_size

_Getter = tuple[Callable[[int], Row], list[str] | None]  # with the class names


class DatasetSource(Source):
    description = "an indexable dataset"
    runs_user_code = numbers_labels = True

    def __init__(self, location: Any, options: SourceOptions) -> None:
        super().__init__(location, options)
        self._count = len(location)
        self._row, self.classes = _getter(location, options.classes, self.image_columns)
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may find one held

    @classmethod
    def accepts(cls, location: Any) -> bool:
        is_indexable = hasattr(location, "__len__") and hasattr(location, "__getitem__")
        return is_indexable and not isinstance(location, Mapping | IterableDataset | bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        known = {name: value for name, value in vars(self).items() if name == "_checker"}
        return DatasetSource, (self.location, self.options), known

    def __len__(self) -> int:
        return self._count

    def row(self, number: int) -> Row:
        with self._locks.setdefault(os.getpid(), threading.Lock()):  # `__getitem__` need not be thread-safe.
            return self._row(number)

    def check_unchanged(self) -> None:
        if len(self.location) != self._count:
            raise DatasetError(
                f"The dataset had {self._count:,} rows when it was opened, and now has {len(self.location):,}. "
                "Make a new Loader whenever its length changes."
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        """All that is known without reading a row."""
        dataset = self.location
        chosen = np.asarray(dataset.indices).tobytes() if type(dataset) is Subset else b""
        return xxhash.xxh3_64_hexdigest(ascii((type(dataset).__name__, len(self), self.classes)).encode() + chosen)


def _getter(dataset: Any, classes: Sequence[str] | None, columns: Sequence[str]) -> _Getter:
    """The dataset's own values by name, with labels that follow `classes`."""
    if type(dataset) is Subset:
        whole, names = _getter(dataset.dataset, classes, columns)
        return lambda i: whole(int(dataset.indices[i])), names
    if type(dataset) is ConcatDataset:
        return _joined([_getter(part, classes, columns) for part in dataset.datasets], [0, *dataset.cumulative_sizes])
    if hugging_face.is_dataset(dataset):
        item, names = hugging_face.items(dataset, columns), hugging_face.class_names(dataset)
    else:
        item, names = torchvision_datasets.items(dataset), torchvision_datasets.class_names(dataset)
    relabel = Relabeller(names, classes)
    return lambda i: relabel(to_row(item(i), columns)), names if classes is None else list(classes)


def _joined(parts: list[_Getter], starts: list[int]) -> _Getter:
    named = [classes for _, classes in parts if classes]
    if any(classes != named[0] for classes in named):
        raise ValueError(
            "The parts of the ConcatDataset have different classes, so one label would mean two things. "
            "List all their names in classes=, to number them alike."
        )

    def row(i: int) -> Row:
        part = bisect.bisect_right(starts, i) - 1
        return parts[part][0](i - starts[part])

    return row, named[0] if len(named) == len(parts) else None


def to_row(item: Any, columns: Sequence[str]) -> Row:
    """Name the values of a tuple, or of a lone image."""
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        item = item._asdict()
    elif isinstance(item, tuple | list):
        if len(item) not in (len(columns), len(columns) + 1):
            raise NotARow(f"its {len(item)} values are not {[*columns, LABEL]}; return a dict to name them")
        item = dict(zip([*columns, LABEL], item, strict=False))
        if isinstance(target := item.get(LABEL), Mapping):  # as detection datasets give
            if clash := [name for name in columns if name in target]:
                raise NotARow(f"its target has the key {clash[0]!r}, which names the image; set columns= to another")
            item = {name: item[name] for name in columns} | dict(target)
        elif isinstance(target, Image.Image):
            values = np.array(target)
            item[LABEL] = (
                Mask(values) if is_mask(target) and image_size(target) == image_size(item[columns[0]]) else values
            )
    elif not isinstance(item, Mapping):
        item = {columns[0]: item}
    if not all(isinstance(name, str) for name in item):
        raise NotARow(f"its keys {list(item)} are not all strings")
    return dict(item)
