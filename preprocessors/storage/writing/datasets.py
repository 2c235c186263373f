"""Indexable datasets as rows for the shard writer."""

import bisect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask, TVTensor

from preprocessors.storage.classes import match_classes
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.options import PackOptions
from preprocessors.targets import Boxes
from preprocessors.targets.nesting import PICTURES
from preprocessors.targets.rules import is_custom
from preprocessors.targets.schema import implied

Row = dict[str, Any]

_TARGETS = BoundingBoxes, KeyPoints, Mask
_ROWS_PEEKED = 16  # for one that can be read


@dataclass(frozen=True)
class Input:
    """What is to be packed. Only one thread calls `row`, so it need not be thread-safe."""

    count: int
    row: Callable[[int], Row]
    classes: list[str] | None = None
    place: str = ""  # follows "Row 3" in messages


class NotARow(TypeError):
    """The dataset gives something that cannot be packed, so skipping rows would not help."""


def from_dataset(source: Any, classes: Sequence[str] | None, options: PackOptions) -> tuple[Input, PackOptions]:
    """The rows, and `options` with the targets that the dataset's tv_tensors imply, unless some are given."""
    if isinstance(source, Mapping) or not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(
            f"Cannot pack a {type(source).__name__}. Pass a path, a Ray Dataset, or an object with __len__ and "
            "__getitem__ that gives dicts or (image, label) pairs."
        )
    item, own_classes = _items(source)
    peeked: dict[int, Row | Exception] = {}  # each serves once, so that the dataset is not asked twice

    def row(i: int) -> Row:
        found = peeked.pop(i) if i in peeked else _to_row(item(i), options.columns)
        if isinstance(found, Exception):
            raise found
        # A target keeps its class, which says what its numbers mean.
        return {
            name: v.numpy() if isinstance(v, TVTensor) and name not in options.declared else v
            for name, v in found.items()
        }

    for i in range(min(len(source), _ROWS_PEEKED) if options.targets is None else 0):
        try:
            peeked[i] = _to_row(as_given := _named(item(i), options.columns), options.columns)
        except Exception as error:
            peeked[i] = error
            continue
        options = replace(options, targets=_implied_targets(as_given, options.columns) or None)
        break
    return with_classes(Input(len(source), row, own_classes), classes), options


def _implied_targets(row: Mapping[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """What torchvision would move with the image. A picture of another size, such as a thumbnail, stays as it is."""
    size = _size(row.get(columns[0]))
    cells = {name: value for name, value in row.items() if name not in columns and not is_custom(type(value))}
    cells = {name: value for name, value in cells.items() if not isinstance(value, PICTURES) or _size(value) == size}
    return {
        name: replace(declared, clamping_mode=cells[name].clamping_mode) if isinstance(declared, Boxes) else declared
        for name, declared in implied(cells).items()
    }


def _size(image: Any) -> list[int] | None:
    is_image = isinstance(image, Image.Image) or (isinstance(image, torch.Tensor) and image.ndim > 1)
    return F.get_size(image) if is_image else None


def with_classes(rows: Input, classes: Sequence[str] | None) -> Input:
    """Renumber labels to follow `classes`. Labels that have no names yet are taken to follow it already."""
    if classes is None:
        return rows
    numbers = dict(enumerate(match_classes(rows.classes or [], classes, "The dataset")))
    by_name = {name: number for number, name in enumerate(classes)}  # Matching takes as long as there are classes.

    def renumbered(i: int) -> Row:
        row = rows.row(i)
        label = row.get(LABEL)
        if isinstance(label, pa.Scalar):
            label = row[LABEL] = label.as_py()
        if isinstance(label, str):
            row[LABEL] = by_name[label] if label in by_name else match_classes([label], classes, "The row")[0]
        elif numbers and label is not None:
            row[LABEL] = numbers.get(int(label), int(label))
        return row

    return Input(rows.count, renumbered, list(classes), rows.place)


def _items(dataset: Any) -> tuple[Callable[[int], Any], list[str] | None]:
    """How to get an item, and the dataset's class names."""
    from torchvision.datasets import folder  # slow to import, and folders do not need it

    if type(dataset) is Subset:
        item, classes = _items(dataset.dataset)
        return lambda i: item(int(dataset.indices[i])), classes
    if type(dataset) is ConcatDataset:
        return _joined(dataset)
    names = getattr(dataset, "classes", None)
    same_labels = getattr(dataset, "target_transform", None) is None
    named = same_labels and isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    classes = list(names) if named and names else None
    only_opens_files = (
        type(dataset).__getitem__ is folder.DatasetFolder.__getitem__
        and dataset.loader in (folder.default_loader, folder.pil_loader)
        and dataset.transform is None
        and same_labels
    )
    return (dataset.samples if only_opens_files else dataset).__getitem__, classes


def _joined(dataset: ConcatDataset[Any]) -> tuple[Callable[[int], Any], list[str] | None]:
    items, names = zip(*map(_items, dataset.datasets), strict=True)
    starts, named = [0, *dataset.cumulative_sizes], [classes for classes in names if classes]
    if any(classes != named[0] for classes in named):
        warnings.warn("The parts of the ConcatDataset have different classes, so one label may mean two.", stacklevel=2)

    def item(i: int) -> Any:
        part = bisect.bisect_right(starts, i) - 1
        return items[part](i - starts[part])

    return item, names[0] if all(classes == names[0] for classes in names) else None


def _named(item: Any, columns: Sequence[str]) -> Mapping[str, Any]:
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
        elif isinstance(target, Image.Image):  # a mask, whose values are class numbers even if it has a palette
            values = np.array(target)
            is_mask = values.ndim == 2 and _size(target) == _size(item[columns[0]])
            item[LABEL] = Mask(values) if is_mask else values
    elif not isinstance(item, Mapping):
        item = {columns[0]: item}
    if not all(isinstance(name, str) for name in item):
        raise NotARow(f"its keys {list(item)} are not all strings")
    return item


def _to_row(item: Any, columns: Sequence[str]) -> Row:
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, _TARGETS) else _detach(value)
        for name, value in _named(item, columns).items()
    }


def _detach(value: Any) -> Any:
    """A value that other threads can use later, even if the dataset reuses its buffer or its open file."""
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            raise NotARow("Arrow cannot hold bfloat16; convert it to float32")
        value = value.numpy(force=True)
    if isinstance(value, list | tuple):
        return [_member(member) for member in value]
    if isinstance(value, dict):
        return {key: _member(member) for key, member in value.items()}
    return value.copy() if isinstance(value, np.ndarray | Image.Image | bytearray) else value


def _member(value: Any) -> Any:
    """Within a list or a dict, Arrow takes only arrays of one axis."""
    value = _detach(value)
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return [_member(row) for row in value] if value.ndim else value[()]
    return value
