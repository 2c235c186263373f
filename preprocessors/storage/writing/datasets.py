"""Indexable datasets as rows for the shard writer."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask, TVTensor

from preprocessors import targets
from preprocessors.storage.classes import match_classes, renumbering
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.importers import hugging_face, torchvision_datasets
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.own_files import noting_opened_files, own_file
from preprocessors.storage.writing.pictures import own_mode
from preprocessors.targets.declarations import implied
from preprocessors.targets.nesting import PICTURES, image_size
from preprocessors.targets.rules import is_custom

Row = dict[str, Any]

_TARGETS = BoundingBoxes, KeyPoints, Mask
_ROWS_PEEKED = 16  # spread over the dataset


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
    given = _given_rows(source, classes, options.columns)
    peeked, chosen = _peek(given, options)

    def row(i: int) -> Row:
        # A row that was peeked at serves once, so that the dataset is not asked twice.
        found = peeked.pop(i) if i in peeked else _fetch(given, i, chosen)
        if isinstance(found, Exception):
            raise found
        if chosen.read_as == "L" and options.mode is None and found.modes - {"L"}:
            raise NotARow("it is in colour, and the rows looked at first are grey; pass mode='RGB' or mode='L'")
        for name, value in found.row.items() if options.targets is None else ():
            if isinstance(value, _TARGETS) and name not in chosen.declared:
                raise NotARow(
                    f"its {name!r} is a {type(value).__name__}, unlike the first row's; declare it in targets="
                )
        # A target keeps its class, which says what its numbers mean.
        return {
            name: v.numpy() if isinstance(v, TVTensor) and name not in chosen.declared else v
            for name, v in found.row.items()
        }

    return replace(given, row=row), chosen


class _Fetched(NamedTuple):
    row: Row  # safe to use later on another thread
    modes: set[str]  # of its images
    targets: dict[str, Any]  # those that its values imply, if asked for


def _peek(given: Input, options: PackOptions) -> tuple[dict[int, _Fetched | Exception], PackOptions]:
    """Some rows, and `options` with the first one's targets and with the mode that they all have, unless given."""
    peeked: dict[int, _Fetched | Exception] = {}
    modes: set[str] = set()
    first = True
    for i in np.linspace(0, given.count - 1, min(given.count, _ROWS_PEEKED)).astype(int).tolist():
        try:
            peeked[i] = found = _fetch(given, i, options, imply=first and options.targets is None)
        except Exception as error:
            peeked[i] = error
            continue
        options, first = replace(options, targets=found.targets or options.targets), False
        modes |= found.modes
        if "RGB" in modes:
            break
    is_storable = modes == {"L"} or (modes == {"RGBA"} and options.quality is None)  # JPEG has no alpha.
    if is_storable and options.mode in (None, *modes):
        options = replace(options, read_as=modes.pop())
    return peeked, options


def _fetch(given: Input, i: int, options: PackOptions, imply: bool = False) -> _Fetched:
    with noting_opened_files() as opened:
        found = given.row(i)
    declared = _implied_targets(found, options.columns) if imply else {}
    options = replace(options, targets=declared) if declared else options
    images = [*options.columns, *(name for name, each in options.declared.items() if getattr(each, "colour", False))]
    row, modes = {}, set()
    for name, value in found.items():
        if name in images and value is not None:
            pixels = _detach(value) if isinstance(value, torch.Tensor) else value
            modes.add(own_mode(pixels, options.layout))
            value = (name in options.columns and own_file(pixels, opened, options)) or value
        row[name] = value.detach().to("cpu", copy=True) if isinstance(value, _TARGETS) else _detach(value)
    return _Fetched(row, modes, declared)


def _implied_targets(row: Mapping[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """What torchvision would move with the image. A picture of another size, such as a thumbnail, stays as it is."""
    size = image_size(row.get(columns[0]))
    cells = {name: value for name, value in row.items() if name not in columns and not is_custom(type(value))}
    cells = {
        name: value for name, value in cells.items() if not isinstance(value, PICTURES) or image_size(value) == size
    }
    try:
        found = implied(cells)
    except TypeError as error:
        raise NotARow(str(error)) from None
    # As a second picture, a mask's ids would be blended and made into colours.
    return found | {name: targets.Mask() for name, value in cells.items() if _is_mask(value)}


def _is_mask(value: Any) -> bool:
    """A PIL image of one band, whose values are class numbers even if it has a palette."""
    return isinstance(value, Image.Image) and len(value.getbands()) == 1


def with_classes(rows: Input, classes: Sequence[str] | None) -> Input:
    """Renumber labels to follow `classes`. Labels that have no names yet are taken to follow it already."""
    if classes is None:
        return rows
    moved = renumbering(dict(enumerate(rows.classes or [])), classes, "The dataset")
    by_name = {name: number for number, name in enumerate(classes)}  # Matching takes as long as there are classes.

    def renumbered(i: int) -> Row:
        row = rows.row(i)
        label = row.get(LABEL)
        label = label.as_py() if isinstance(label, pa.Scalar) else label
        if isinstance(label, str):
            label = by_name[label] if label in by_name else match_classes([label], classes, "The row")[0]
        elif not moved or (LABEL in row and label is None):
            return row
        elif label is None or np.size(label := np.asarray(label)) != 1 or label.item() % 1:
            raise NotARow("classes= can renumber only a 'label' of one whole number; give the dataset's own order")
        else:
            label = moved.get(int(label.item()), int(label.item()))
        return row | {LABEL: label}

    return Input(rows.count, renumbered, list(classes), rows.place)


def _given_rows(dataset: Any, classes: Sequence[str] | None, columns: Sequence[str]) -> Input:
    """The dataset's own values by name, with labels that follow `classes`."""
    if type(dataset) is Subset:
        whole = _given_rows(dataset.dataset, classes, columns)
        return Input(len(dataset), lambda i: whole.row(int(dataset.indices[i])), whole.classes)
    if type(dataset) is ConcatDataset:
        return _joined([_given_rows(part, classes, columns) for part in dataset.datasets])
    if hugging_face.is_dataset(dataset):
        item, names = hugging_face.items(dataset, columns), hugging_face.class_names(dataset)
    else:
        item, names = torchvision_datasets.items(dataset), torchvision_datasets.class_names(dataset)
    return with_classes(Input(len(dataset), lambda i: dict(_named(item(i), columns)), names), classes)


def _joined(parts: list[Input]) -> Input:
    starts = np.cumsum([0, *(part.count for part in parts)]).tolist()
    named = [part.classes for part in parts if part.classes]
    if any(classes != named[0] for classes in named):
        raise ValueError(
            "The parts of the ConcatDataset have different classes, so one label would mean two things. "
            "List all their names in classes=, to number them alike."
        )

    def row(i: int) -> Row:
        part = bisect.bisect_right(starts, i) - 1
        return parts[part].row(i - starts[part])

    return Input(starts[-1], row, named[0] if len(named) == len(parts) else None)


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
        elif isinstance(target, Image.Image):
            values = np.array(target)
            item[LABEL] = (
                Mask(values) if _is_mask(target) and image_size(target) == image_size(item[columns[0]]) else values
            )
    elif not isinstance(item, Mapping):
        item = {columns[0]: item}
    if not all(isinstance(name, str) for name in item):
        raise NotARow(f"its keys {list(item)} are not all strings")
    return item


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
