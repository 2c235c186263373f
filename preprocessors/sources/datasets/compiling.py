"""Move the transform of one of torchvision's datasets into the pipeline, where that gives the same.

It runs as written in a subclass with its own `__getitem__`, in a `ConcatDataset` whose parts' transforms differ, where
it is for the image alone beside targets that follow the Loader's, and with several views.
"""

from typing import Any

import torch
from PIL import Image

from preprocessors.sources.base import Source
from preprocessors.sources.coco.source import CocoSource
from preprocessors.sources.datasets import torchvision_datasets
from preprocessors.sources.datasets.own_transform import OwnTransform
from preprocessors.sources.datasets.parts import parts_of
from preprocessors.sources.datasets.source import DatasetSource
from preprocessors.targets.undeclared import shapes_in


def split_transform(source: Source, after: Any) -> tuple[Source, OwnTransform | None]:
    """The source without its dataset's transform, and that for the pipeline. `after` is the pipeline's own."""
    dataset, options = source.location, source.options
    if not isinstance(source, DatasetSource) or len(source.image_columns) > 1 or not len(source):
        return source, None
    parts = parts_of(dataset)
    if not all(map(torchvision_datasets.transform_attribute, parts)):
        return source, None
    if options.targets is None and torchvision_datasets.is_wrapped(parts[0]) and CocoSource.reads(dataset):
        own = OwnTransform(dataset, has_targets=True)
        own.is_required = bool(own(after))
        return (CocoSource(dataset, options), own) if own.is_required else (source, None)

    own = OwnTransform(dataset)
    own.is_compiled = True
    bare = DatasetSource(dataset, options, own)
    has_rasters = False
    if not all(map(_gives_pictures_and_labels, parts)):
        is_picture, has_rasters = bare.without_trace(lambda: _first_row(bare))
        if not is_picture:  # Python code would get an array as a tensor, and a path as its picture.
            return source, None
    if bare.targets and options.targets is not None:  # The caller has said which follow the Loader's transform.
        return source, None
    has_targets = bool(bare.targets or options.declared)
    bare.own_transform = own = OwnTransform(dataset, has_targets, has_rasters and not has_targets)
    own(after)
    return (bare, own) if own.is_compiled else (source, None)


def _gives_pictures_and_labels(part: Any) -> bool:
    is_separate = torchvision_datasets.transform_attribute(part) == "transform"
    return is_separate and part.target_transform is None and torchvision_datasets.loads_with_pillow(part)


def _first_row(source: DatasetSource) -> tuple[bool, bool]:
    """Whether its image is a picture, and whether it has other values of several axes."""
    try:
        row = source.row(0)
    except Exception:  # which is reported when the row is due
        return False, False
    image = row.pop(source.image_columns[0])
    is_picture = isinstance(image, Image.Image | torch.Tensor)
    is_picture |= all(map(torchvision_datasets.loads_with_pillow, parts_of(source.location)))
    return is_picture, any(len(shape) > 1 for shape in shapes_in(row, source.options.decoding))
