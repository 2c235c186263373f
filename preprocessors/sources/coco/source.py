"""A COCO file, or torchvision's dataset of one, as a source."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Subset
from torchvision.transforms.v2 import functional as F

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.sources.base import Source, SourceOptions, register
from preprocessors.sources.coco.image_folder import find_folder
from preprocessors.sources.coco.index import CATEGORY_LISTS, CocoIndex, Entry, listed_in, load, to_id
from preprocessors.sources.coco.masks import OVERLAP, InstanceMasks, SemanticMask, require_pycocotools
from preprocessors.sources.coco.targets import EXTRAS, IGNORE, declare, extras_of, is_semantic, linked_columns
from preprocessors.sources.datasets.parts import parts_of
from preprocessors.sources.shared.listed_files import image_column
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.writing.rows import Row
from preprocessors.storage.writing.target_cells import STATED_SIZE
from preprocessors.targets import Boxes, KeyPoints, Mask
from preprocessors.targets.base import Size


@register
class CocoSource(Source):
    description = "a COCO file"
    suffixes = (".json",)
    own_options = ("image_folder",)
    numbers_labels = True

    def __init__(self, location: Any, options: SourceOptions) -> None:
        asked = options.declared if isinstance(options.targets, Mapping) else options.targets
        folder = options.image_folder
        rows: Sequence[int]
        if isinstance(location, str | os.PathLike):
            index = CocoIndex(load(location), files.shown(location), options.on_error)
            folder, rows = folder or find_folder(location, index.file_names), range(len(index.images))
        else:
            dataset, ids, wrapped_for = _unwrapped(location)
            index = CocoIndex(dataset.coco.dataset, "the CocoDetection", options.on_error)
            places = {image: row for row, image in enumerate(index.ids)}
            folder, rows = folder or dataset.root, [places[to_id(image)] for image in ids]
            asked = wrapped_for if asked is None else asked
        self._index, self._rows, self.targets = index, rows, declare(index, asked)
        self._numbers, self.classes = index.numbering(options.classes)
        if any(isinstance(declared, Mask) for declared in self.targets.values()):
            require_pycocotools()
        odd = [number for number in self._numbers.values() if not 0 < number < OVERLAP]
        if odd and any(map(is_semantic, self.targets.values())):
            raise ValueError(
                f"{index.name} has the label {odd[0]}, and a semantic mask holds labels from 1 to {OVERLAP - 1}. "
                "List a background and then the categories' names in classes=, or pack a mask for each instance."
            )
        self.root = files.absolute(folder)
        self._names, self._paths = index.files(rows, self.root, options.on_error)
        self._ids_are_text = any(isinstance(image_id, str) for image_id in index.ids)
        self._points, self._linked = _most_points(index), linked_columns(index)
        self._lists = [field for field in CATEGORY_LISTS if any(field in entry for entry in index.images)]
        ragged, self._has_label = self._lists, False
        if not self.targets and any(index.annotations):  # as in a file for classification
            self._linked = [name for name in self._linked if name not in ("iscrowd", "area")]
            self._has_label = all(len(own) == 1 for own in index.annotations)
            ragged = [*ragged, *(name for name in ("labels", IGNORE) if name in self._linked)]
        elif all(map(is_semantic, self.targets.values())):
            self._linked = []
        shapes = {**dict.fromkeys(ragged, (None,)), **options.shapes}
        super().__init__(location, replace(options, targets=self.targets, shapes=shapes))
        self._image, self._had_transforms = image_column(self.image_columns), _transforms_of(location) is not None
        if not isinstance(location, str | os.PathLike):
            self.item_form = self._image, {name: name for name in ("image_id", *self.targets, *self._linked)}

    @classmethod
    def accepts(cls, location: Any) -> bool:
        if isinstance(location, str | os.PathLike):
            return super().accepts(location)
        return cls.reads(location) and _transforms_of(location) is None

    @staticmethod
    def reads(dataset: Any) -> bool:
        """Whether it gives the rows that this dataset would without its transforms."""
        return _unwrapped(dataset)[0] is not None

    def check_unchanged(self) -> None:
        if not self._had_transforms and _transforms_of(self.location) is not None:
            raise DatasetError("The CocoDetection was given transforms after it was opened. Make a new Loader.")

    def __len__(self) -> int:
        return len(self._rows)

    @functools.cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest("\0".join(self._names).encode(errors="backslashreplace"))

    def name(self, row: int) -> str:
        return f"Row {row} ({files.shown(self._paths[row])})"

    def row(self, number: int) -> Row:
        index, at, name = self._index, self._rows[number], self._names[number]
        entry, annotations, image_id = index.images[at], index.annotations[at], index.ids[at]
        try:
            labels = [self._numbers[to_id(annotation["category_id"])] for annotation in annotations]
            size = _size(entry)
            cells = {n: _target(each, annotations, labels, size, self._points) for n, each in self.targets.items()}
            cells |= _linked(annotations, labels, self._linked)
            if self._has_label:
                cells[LABEL] = labels[0]
            for field in self._lists:
                cells[field] = np.array([self._numbers[to_id(key)] for key in listed_in(entry, field)], np.int64)
        except BadImage as error:
            raise BadImage(f"The image {image_id!r} ({name}) in {index.name} has {error}") from None
        identity = {"image_id": str(image_id) if self._ids_are_text else image_id, "path": name}
        return {self._image: self._paths[number], **identity, **cells, STATED_SIZE: size}


def _transforms_of(dataset: Any) -> Any:
    return getattr(parts_of(dataset)[0], "transforms", None)


def _unwrapped(dataset: Any) -> tuple[Any, Sequence[Any], list[str] | None]:
    """The CocoDetection within, if it only opens its files, or else None; the ids in use; its wrapper's targets.

    Reading past it keeps the files' bytes.
    """
    from torchvision.datasets import CocoDetection  # slow to import
    from torchvision.tv_tensors._dataset_wrapper import VisionDatasetTVTensorWrapper

    if type(dataset) is Subset:
        inner, ids, targets = _unwrapped(dataset.dataset)
        return inner, [] if inner is None else [ids[int(i)] for i in dataset.indices], targets
    if not isinstance(dataset, CocoDetection):
        return None, [], None
    targets = None
    if isinstance(dataset, VisionDatasetTVTensorWrapper):
        keys, dataset = dataset._target_keys or ["boxes"], dataset._dataset
        targets = [name for name in ("boxes", "masks") if keys == "all" or name in keys]
    methods = ("__getitem__", "_load_image", "_load_target")
    is_plain = all(getattr(type(dataset), name) is getattr(CocoDetection, name) for name in methods)
    return (dataset, dataset.ids, targets) if is_plain else (None, [], None)


def _size(image: Entry) -> Size | None:
    height, width = to_id(image.get("height") or 0), to_id(image.get("width") or 0)
    if isinstance(height, str) or isinstance(width, str):
        raise BadImage(f"the size {height!r} × {width!r}. Give whole numbers of pixels.")
    return (height, width) if height and width else None


def _most_points(index: CocoIndex) -> int:
    """Categories with fewer keypoints are padded with invisible ones."""
    named = [category.get("keypoints") for category in index.categories.values()]
    if counts := [len(names) for names in named if names and isinstance(names, list)]:
        return max(counts)
    given = (annotation.get("keypoints") for annotation in index.every_annotation())
    return max((len(points) // 3 for points in given if isinstance(points, list)), default=0)


def _target(declared: Any, annotations: Sequence[Entry], labels: list[int], size: Size | None, points: int) -> Any:
    if isinstance(declared, Boxes):
        boxes = np.array(list(map(_box, annotations)), np.float32).reshape(-1, 4)
        return F.convert_bounding_box_format(torch.from_numpy(boxes), "XYWH", declared.format).numpy()
    if isinstance(declared, KeyPoints):
        keypoints = np.zeros((len(annotations), points * 3), np.float32)
        for own, annotation in zip(keypoints, annotations, strict=True):
            if given := annotation.get("keypoints"):
                count = min(len(given) // 3, points) * 3 if isinstance(given, list) else points * 3
                own[:count] = _numbers(annotation, "keypoints", count)
        return keypoints.reshape(len(annotations), points, 3)
    if size is None:
        raise BadImage("no 'height' and 'width', which its masks need. Add them, or leave masks out of targets=.")
    segmentations = [annotation.get("segmentation") for annotation in annotations]
    if not is_semantic(declared):
        return InstanceMasks(segmentations)
    if bare := [each.get("id") for each in annotations if each.get("segmentation") in (None, [], [[]])]:
        raise BadImage(f"the annotation {bare[0]!r} with no 'segmentation', which would count as background. Add one.")
    return SemanticMask(segmentations, labels)


def _box(annotation: Entry) -> np.ndarray:
    """XYWH. A box that was dragged leftwards or upwards has a negative side, and starts at its far corner."""
    attributes = annotation.get("attributes")
    if angle := annotation.get("rotation") or (isinstance(attributes, dict) and attributes.get("rotation")):  # CVAT's
        raise BadImage(
            f"the annotation {annotation.get('id')!r}, whose box is turned by {angle!r}. "
            "Export upright boxes, or leave boxes out of targets=."
        )
    corner, sides = _numbers(annotation, "bbox", 4).reshape(2, 2)
    return np.concatenate([corner + np.minimum(sides, 0), np.abs(sides)])


def _linked(annotations: Sequence[Entry], labels: list[int], columns: list[str]) -> Row:
    def flags(key: str) -> np.ndarray:
        return np.array([bool(each.get(key) and _numbers(each, key, None)) for each in annotations], np.int64)

    makers: dict[str, Callable[[], Any]] = {
        "labels": lambda: np.array(labels, np.int64),
        "iscrowd": lambda: flags("iscrowd"),
        "area": lambda: np.abs(np.array(list(map(_area, annotations)), np.float32)),
        IGNORE: lambda: flags(IGNORE),
        EXTRAS: lambda: [json.dumps(extras_of(each), default=str) for each in annotations],
    }
    return {name: makers[name]() for name in columns}


def _area(annotation: Entry) -> float:
    if annotation.get("area") is not None:
        return float(_numbers(annotation, "area", None))
    return float(_numbers(annotation, "bbox", 4)[2:].prod()) if annotation.get("bbox") else np.nan


def _numbers(annotation: Entry, key: str, count: int | None) -> np.ndarray:
    """`count` numbers, or a single one for None. Some tools write them as text."""
    value = annotation.get(key)
    try:
        numbers = np.array(value, np.float64)
        if numbers.shape == (() if count is None else (count,)) and (key == "keypoints" or np.isfinite(numbers).all()):
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    wanted = "a number" if count is None else f"{count} numbers"
    raise BadImage(f"the annotation {annotation.get('id')!r}, whose {key!r} is {value!r:.80}. Give it {wanted}.")
