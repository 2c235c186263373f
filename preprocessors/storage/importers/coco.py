"""A COCO file, or torchvision's dataset of one, as rows for the shard writer."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from torchvision.transforms.v2 import functional as F

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.storage.folders import image_column
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.importers.coco_files import find_folder
from preprocessors.storage.importers.coco_index import CATEGORY_LISTS, Entry, Index, listed_in, load, to_id
from preprocessors.storage.importers.coco_masks import OVERLAP, InstanceMasks, SemanticMask, require_pycocotools
from preprocessors.storage.importers.coco_targets import EXTRAS, IGNORE, declare, extras_of, is_semantic, linked_columns
from preprocessors.storage.importers.listed_files import absolute
from preprocessors.storage.options import PackOptions, SourceOptions
from preprocessors.storage.writing.datasets import Input, Row
from preprocessors.storage.writing.target_cells import STATED_SIZE
from preprocessors.targets import Boxes, KeyPoints, Mask
from preprocessors.targets.base import Size


def from_file(path: str | os.PathLike[str], reading: SourceOptions, options: PackOptions) -> tuple[Input, PackOptions]:
    index = Index(load(path), files.shown(path), options.on_error)
    folder = find_folder(path, index.file_names) if reading.image_folder is None else absolute(reading.image_folder)
    return _to_input(index, range(len(index.images)), folder, reading, options)


def from_torchvision(source: Any, reading: SourceOptions, options: PackOptions) -> tuple[Input, PackOptions] | None:
    """For a CocoDetection that only opens its files, or a Subset of one. Reading past it keeps the files' bytes."""
    from torchvision.datasets import CocoDetection  # slow to import
    from torchvision.tv_tensors._dataset_wrapper import VisionDatasetTVTensorWrapper

    rows: Sequence[int] | None = None
    while type(source) is Subset:
        rows = source.indices if rows is None else [source.indices[int(i)] for i in rows]
        source = source.dataset
    if not isinstance(source, CocoDetection) or source.transforms is not None:
        return None
    if isinstance(source, VisionDatasetTVTensorWrapper):
        keys = source._target_keys or ["boxes"]
        if options.targets is None:
            options = replace(options, targets=[name for name in ("boxes", "masks") if keys == "all" or name in keys])
        source = source._dataset
    methods = ("__getitem__", "_load_image", "_load_target")
    if any(getattr(type(source), name) is not getattr(CocoDetection, name) for name in methods):
        return None
    index = Index(source.coco.dataset, "the CocoDetection", options.on_error)
    places = {image: row for row, image in enumerate(index.ids)}
    ids = source.ids if rows is None else [source.ids[int(i)] for i in rows]
    return _to_input(index, [places[to_id(image)] for image in ids], absolute(source.root), reading, options)


def _to_input(
    index: Index, rows: Sequence[int], folder: str, reading: SourceOptions, options: PackOptions
) -> tuple[Input, PackOptions]:
    image, targets = image_column(options.columns), declare(index, options.targets)
    numbers, classes = index.numbering(reading.classes)
    if any(isinstance(declared, Mask) for declared in targets.values()):
        require_pycocotools()
    if any(map(is_semantic, targets.values())) and (odd := [n for n in numbers.values() if not 0 < n < OVERLAP]):
        raise ValueError(
            f"{index.name} has the label {odd[0]}, and a semantic mask holds labels from 1 to {OVERLAP - 1}. "
            "List a background and then the categories' names in classes=, or pack a mask for each instance."
        )
    names, paths = index.files(rows, folder, options.on_error)
    ids_are_text = any(isinstance(image_id, str) for image_id in index.ids)
    points, linked = _most_points(index), linked_columns(index)
    lists = [field for field in CATEGORY_LISTS if any(field in entry for entry in index.images)]
    only_categories = not targets and any(index.annotations)  # as in a file for classification
    one_each = all(len(own) == 1 for own in index.annotations)

    def row(i: int) -> Row:
        entry, annotations, image_id = index.images[rows[i]], index.annotations[rows[i]], index.ids[rows[i]]
        try:
            labels = [numbers[to_id(annotation["category_id"])] for annotation in annotations]
            size = _size(entry)
            cells = {name: _target(declared, annotations, labels, size, points) for name, declared in targets.items()}
            if not all(map(is_semantic, targets.values())):
                cells |= _linked(annotations, labels, linked)
            elif only_categories:
                cells |= _linked(annotations, labels, [name for name in linked if name not in ("iscrowd", "area")])
                cells |= {LABEL: labels[0]} if one_each else {}
            for field in lists:
                cells[field] = np.array([numbers[to_id(key)] for key in listed_in(entry, field)], np.int64)
        except BadImage as error:
            raise BadImage(f"The image {image_id!r} ({names[i]}) in {index.name} has {error}") from None
        identity = {"image_id": str(image_id) if ids_are_text else image_id, "path": names[i]}
        return {image: paths[i], **identity, **cells, STATED_SIZE: size}

    ragged = [*lists, *(name for name in ("labels", IGNORE) if only_categories and name in linked)]
    shapes = {**dict.fromkeys(ragged, (None,)), **options.shapes}
    return Input(len(rows), row, classes), replace(options, targets=targets, shapes=shapes)


def _size(image: Entry) -> Size | None:
    height, width = to_id(image.get("height") or 0), to_id(image.get("width") or 0)
    if isinstance(height, str) or isinstance(width, str):
        raise BadImage(f"the size {height!r} × {width!r}. Give whole numbers of pixels.")
    return (height, width) if height and width else None


def _most_points(index: Index) -> int:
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
