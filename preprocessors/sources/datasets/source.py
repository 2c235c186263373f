"""An indexable dataset as a source.

Its items are dicts, or tuples of an image, a label and further values, which become "item[2]" and so on. The Loader
asks for them afresh in each epoch, in its workers, by `__getitems__` where there is one. A dataset that mostly waits
gets up to four workers for each core. Up to sixteen rows are also read at the start, to find the columns, targets and
mode. A row that raises or is None is a bad row.
"""

import contextlib
import copy
import functools
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset
from torchvision.tv_tensors import Mask

from preprocessors import files
from preprocessors.codecs.unread_images import as_pillow_reads, deferring_conversions
from preprocessors.errors import BadImage
from preprocessors.forking import as_torch_worker, worker_info
from preprocessors.sources.base import Source, SourceOptions
from preprocessors.sources.datasets import hugging_face, tensors, torchvision_datasets
from preprocessors.sources.datasets.own_transform import OwnTransform
from preprocessors.sources.datasets.parts import locate, parts_of
from preprocessors.sources.datasets.random_rows import refuse_random_rows
from preprocessors.sources.shared.checking import NotARow, attempt, is_mask
from preprocessors.sources.shared.classes import Relabeller, shared_classes
from preprocessors.sources.shared.collation import Rows
from preprocessors.storage.format.columns import FURTHER, LABEL
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.rows import NumberedRows, Row
from preprocessors.storage.writing.writer import WrittenPart
from preprocessors.targets.nesting import image_size

_ROWS_AT_ONCE = 64  # where they are not those of a batch


class DatasetSource(Source):
    description = "an indexable dataset"
    runs_user_code = numbers_labels = True

    def __init__(self, location: Any, options: SourceOptions, own_transform: OwnTransform | None = None) -> None:
        super().__init__(location, options)
        self.own_transform, self._count = own_transform, len(location)
        self._parts = {id(part): part for part in parts_of(location)}
        names = {key: _class_names(part) for key, part in self._parts.items()}
        self.classes = (
            shared_classes(list(names.values()), "The parts of the ConcatDataset")
            if options.classes is None
            else list(options.classes)
        )
        self._relabellers = {key: Relabeller(own, options.classes) for key, own in names.items()}
        self._with_images = True
        Image.init()  # Or the workers of each pass would import Pillow's plugins anew.
        self._batch_getters = self._find_batch_getters()
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may find one held

    @classmethod
    def accepts(cls, location: Any) -> bool:
        is_indexable = hasattr(location, "__len__") and hasattr(location, "__getitem__")
        return is_indexable and not isinstance(location, Mapping | IterableDataset | bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        known = {name: value for name, value in vars(self).items() if name == "_checker"}
        return DatasetSource, (self.location, self.options, self.own_transform), known

    def __len__(self) -> int:
        return self._count

    def row(self, number: int) -> Row:
        ((_, row),) = self._numbered([[number]])
        if isinstance(row, BadImage):
            raise row
        return row

    @property
    def holds_the_gil(self) -> bool:
        return self._as_columns() is None

    @property
    def has_schema(self) -> bool:  # type: ignore[override]
        return not self.holds_the_gil

    def read(self, rows: np.ndarray) -> Rows:
        if (whole := self._as_columns()) is not None:
            with contextlib.suppress(IndexError):  # Read one by one, they show which is at fault.
                places = torch.from_numpy(tensors.inner_rows(self.location, np.asarray(rows, np.int64)))
                columns: dict[str, Any] = {name: values.index_select(0, places) for name, values in whole.items()}
                images = {name: columns.pop(name) for name in self.image_columns}
                return Rows(images, columns, np.arange(len(places)), [], tensors.Unbound(columns))
        return super().read(rows)

    def _as_columns(self) -> Row | None:
        """All rows at once, where they are slices of tensors and no option has to look at each."""
        options, found = self.options, tensors.plain_tensors(self.location)
        if (
            found is None
            or len(found) < len(self.image_columns)
            or options.declared
            or options.shapes
            or options.classes
        ):
            return None
        columns = dict(zip(_names(tuple(self.image_columns), len(found)), found, strict=True))
        are_images = all(columns[name].ndim in (3, 4) and columns[name].numel() for name in self.image_columns)
        return columns if are_images else None

    def name(self, row: int) -> str:
        path = torchvision_datasets.path_of(*locate(self.location, int(row)))
        return f"Row {row} ({files.shown(path)})" if isinstance(path, str | os.PathLike) else super().name(row)

    def column(self, name: str) -> np.ndarray:
        bare = copy.copy(self)
        bare._with_images = False
        bare._batch_getters = bare._find_batch_getters()
        return Source.column(bare, name)

    def write(self, *arguments: Any, **options: Any) -> WrittenPart:
        if not all(type(part) in (list, tuple) for part in self._parts.values()):
            refuse_random_rows(self)
        return super().write(*arguments, **options)

    def check_unchanged(self) -> None:
        if len(self.location) != self._count:
            raise DatasetError(
                f"The dataset had {self._count:,} rows when it was opened, and now has {len(self.location):,}. "
                "Make a new Loader whenever its length changes."
            )
        if {id(part) for part in parts_of(self.location)} != self._parts.keys():
            raise DatasetError("The dataset has other parts than when it was opened. Make a new Loader.")

    @functools.cached_property
    def fingerprint(self) -> str:
        """All that is known without reading a row."""
        dataset = self.location
        chosen = np.asarray(dataset.indices).tobytes() if type(dataset) is Subset else b""
        return xxhash.xxh3_64_hexdigest(ascii((type(dataset).__name__, len(self), self.classes)).encode() + chosen)

    def _numbered(self, shards: Sequence[Iterable[int]]) -> NumberedRows:
        """A list is asked for at once, as a DataLoader asks for a batch."""
        for shard in shards:
            numbers = iter(shard)
            while some := list(itertools.islice(numbers, len(shard) if isinstance(shard, list) else _ROWS_AT_ONCE)):
                yield from zip(some, self._rows(some), strict=True)

    def _rows(self, numbers: list[int]) -> Iterator[Row | BadImage]:
        """Each only when it is due, so that the caller can read its file or copy its buffer before the next."""
        places = [locate(self.location, number) for number in numbers]
        lock = self._locks.setdefault(os.getpid(), threading.Lock())  # `__getitem__` need not be thread-safe.
        as_worker = as_torch_worker(worker_info(self.location))
        getters: dict[int, Callable[[int], Any]] = {}

        def get_row(position: int) -> Row:
            part, inner = places[position]
            if position in fetched:
                item = fetched.pop(position)
            else:
                if id(part) not in getters:
                    getters[id(part)] = self._getter(part)
                with lock, as_worker, deferring_conversions():
                    item = getters[id(part)](inner)
            return self._relabellers[id(part)](to_row(item, self.image_columns))

        with lock, as_worker, deferring_conversions():
            fetched = self._in_batches(places) if self._batch_getters else {}
        for position, number in enumerate(numbers):
            yield attempt(functools.partial(get_row, position), number, self.place)

    def _in_batches(self, places: list[tuple[Any, int]]) -> dict[int, Any]:
        """The items of the parts that can give many at once, by position."""
        positions, items = defaultdict(list), dict[int, Any]()
        for position, (part, _) in enumerate(places):
            positions[id(part)].append(position)
        for key in positions.keys() & self._batch_getters.keys():
            try:
                some = self._batch_getters[key]([places[position][1] for position in positions[key]])
            except Exception:  # Asked for one by one, they show which is at fault.
                continue
            if isinstance(some, list) and len(some) == len(positions[key]):  # and not a batch that is collated already
                items.update(zip(positions[key], some, strict=True))
        return items

    def _find_batch_getters(self) -> dict[int, Callable[[list[int]], Any]]:
        getters: dict[int, Callable[[list[int]], Any]] = {}
        for key, part in self._parts.items():
            if hugging_face.is_dataset(part):
                getters[key] = hugging_face.HuggingFaceItems(part, self.options, self._with_images)
            elif getattr(type(part), "__getitems__", None):  # A wrapper's `__getattr__` would give another's items.
                getters[key] = part.__getitems__
        return getters

    def _getter(self, part: Any) -> Callable[[int], Any]:
        if hugging_face.is_dataset(part) or (id(part) in self._batch_getters and not _has_getitem(part)):
            return lambda number: self._batch_getters[id(part)]([number])[0]
        is_compiled = self.own_transform is not None and self.own_transform.is_compiled
        return torchvision_datasets.items(part, self._load, is_compiled)

    def _load(self, path: str) -> Any:
        """In place of torchvision's loader, which ignores an EXIF orientation. A pack leaves that to its readers."""
        from torchvision.datasets.folder import pil_loader

        options = self.options
        if not self._with_images:
            return None
        if isinstance(options, PackOptions) or options.exif is not None or options.mode not in (None, "RGB"):
            return path
        return as_pillow_reads(files.read_file(path), options.decoding) or pil_loader(path)


def _has_getitem(part: Any) -> bool:
    return type(part).__getitem__ is not Dataset.__getitem__


def _class_names(part: Any) -> list[str] | None:
    return (hugging_face if hugging_face.is_dataset(part) else torchvision_datasets).class_names(part)


def to_row(item: Any, columns: Sequence[str]) -> Row:
    """Name the values of a tuple, or of a lone image."""
    if type(item) is tuple and len(item) > len(columns) and type(item[len(columns)]) in (int, float, torch.Tensor):
        return dict(zip(_names(tuple(columns), len(item)), item, strict=True))  # the usual case, in a fifth of the time
    if item is None:
        raise BadImage("The dataset gave None for it.")
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        item = item._asdict()
    elif isinstance(item, tuple | list):
        if len(item) < len(columns):
            raise NotARow(f"its {len(item)} values are not {[*columns, LABEL]}; return a dict to name them")
        item = dict(zip(_names(tuple(columns), len(item)), item, strict=True))
        if isinstance(target := item.get(LABEL), Mapping):  # as detection datasets give
            del item[LABEL]
            if clash := [name for name in item if name in target]:
                raise NotARow(f"its target has the key {clash[0]!r}, which names the image; set columns= to another")
            item = {name: item[name] for name in columns} | dict(target) | item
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


@functools.lru_cache(maxsize=16)
def _names(columns: tuple[str, ...], count: int) -> list[str]:
    return [*columns, LABEL, *map(FURTHER.format, range(len(columns) + 1, count))][:count]
