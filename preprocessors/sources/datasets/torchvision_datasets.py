"""What torchvision's datasets, and those written like them, say about their files, transforms and classes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from torchvision import get_image_backend

from preprocessors.sources.shared.classes import LARGEST_LABEL, by_number

# The `__getitem__` of these ends with `transform` on the image, or with `transforms` on the image and the target.
_SEPARATE = """
    Caltech101 Caltech256 CelebA CIFAR10 CLEVRClassification DatasetFolder DTD FakeData FER2013 FGVCAircraft Flickr8k
    Flickr30k Flowers102 Food101 GTSRB Imagenette INaturalist LFWPeople LSUNClass MNIST Omniglot PCAM QMNIST
    RenderedSST2 SBU SEMEION StanfordCars STL10 SUN397 SVHN USPS WIDERFace
"""
_JOINT = "Cityscapes CocoDetection Kitti OxfordIIITPet Places365 SBDataset VOCDetection VOCSegmentation"


def transform_attribute(dataset: Any) -> str | None:
    """The attribute that it calls. None unless `__getitem__` is torchvision's own: any other may do anything."""
    return _attributes().get(getattr(type(dataset), "__getitem__", None))


def is_wrapped(dataset: Any) -> bool:
    """By `wrap_dataset_for_transforms_v2`."""
    from torchvision.tv_tensors._dataset_wrapper import VisionDatasetTVTensorWrapper

    return isinstance(dataset, VisionDatasetTVTensorWrapper)


def transform_of(dataset: Any) -> tuple[Any, bool]:
    """The one that takes effect, and whether it gets the target too."""
    from torchvision.datasets.vision import StandardTransform

    if transform_attribute(dataset) == "transform":
        return dataset.transform, False
    if type(dataset.transforms) is StandardTransform:
        return dataset.transforms.transform, False
    return dataset.transforms, dataset.transforms is not None


def loads_with_pillow(dataset: Any) -> bool:
    """Whether it has no `loader`, or the usual one."""
    from torchvision.datasets import folder

    loader = getattr(dataset, "loader", None)
    return loader in (None, folder.pil_loader) or (loader is folder.default_loader and get_image_backend() == "PIL")


def items(dataset: Any, load: Callable[[str], Any], without_transform: bool) -> Callable[[int], Any]:
    """Its `__getitem__`. Where no transform needs a PIL image, `load` takes the place of the usual loader."""
    from torchvision.datasets.vision import StandardTransform

    if transform_attribute(dataset) is None:
        return dataset.__getitem__
    transform, is_joint = transform_of(dataset)
    if transform is not None and not without_transform:
        return dataset.__getitem__
    on_targets = None if is_joint else getattr(dataset.transforms, "target_transform", None)
    changes: dict[str, Any] = {"transform": None, "transforms": StandardTransform(None, on_targets)}
    if getattr(dataset, "loader", None) and loads_with_pillow(dataset):
        changes["loader"] = load
    return functools.partial(type(dataset).__getitem__, _Changed(dataset, changes))


def path_of(dataset: Any, number: int) -> Any:
    """The file of an ImageFolder's row."""
    from torchvision.datasets import DatasetFolder

    return dataset.samples[number][0] if type(dataset).__getitem__ is DatasetFolder.__getitem__ else None


class _Changed:
    """The dataset with some other attributes. It is itself left as it is, since a DataLoader may use it too."""

    def __init__(self, dataset: Any, changes: dict[str, Any]) -> None:
        vars(self).update(changes, _unchanged=dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unchanged, name)

    def __len__(self) -> int:
        return len(self._unchanged)


@functools.cache
def _attributes() -> dict[Any, str]:
    from torchvision import datasets  # slow to import, and folders do not need it
    from torchvision.tv_tensors._dataset_wrapper import VisionDatasetTVTensorWrapper

    named = dict.fromkeys(_SEPARATE.split(), "transform") | dict.fromkeys(_JOINT.split(), "transforms")
    known = {getattr(datasets, name).__getitem__: each for name, each in named.items() if hasattr(datasets, name)}
    return known | {VisionDatasetTVTensorWrapper.__getitem__: "transforms"}


def class_names(dataset: Any) -> list[str] | None:
    """The name of each label. `class_to_idx` made the labels, so it prevails over the order of `classes`."""
    from torchvision.datasets import VOCDetection, VOCSegmentation
    from torchvision.tv_tensors._dataset_wrapper import VOC_DETECTION_CATEGORIES

    if getattr(dataset, "target_transform", None) is not None:
        return None
    names, numbers = getattr(dataset, "classes", None), getattr(dataset, "class_to_idx", None)
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        names = VOC_DETECTION_CATEGORIES if isinstance(dataset, VOCDetection | VOCSegmentation) else None
    if not isinstance(numbers, Mapping) or not all(
        isinstance(name, str) and isinstance(number, Integral) for name, number in numbers.items()
    ):
        numbers = {}
    if names and all(numbers.get(name, number) == number for number, name in enumerate(names)):
        return list(names)
    sharing = defaultdict(list)
    for name, number in numbers.items():
        sharing[int(number)].append(name)
    if not sharing or max(sharing) > LARGEST_LABEL:
        return None
    return by_number({number: ", ".join(own) for number, own in sharing.items()})
