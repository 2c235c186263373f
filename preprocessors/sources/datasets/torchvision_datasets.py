"""What torchvision's datasets, and those written like them, say about their files and classes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from preprocessors.sources.shared.classes import LARGEST_LABEL, by_number


def items(dataset: Any) -> Callable[[int], Any]:
    """An ImageFolder that only opens its files gives their paths."""
    from torchvision.datasets import folder  # slow to import, and folders do not need it

    def item(i: int) -> Any:
        only_opens_files = (  # asked each time, as a transform may be set between epochs
            type(dataset).__getitem__ is folder.DatasetFolder.__getitem__
            and dataset.loader in (folder.default_loader, folder.pil_loader)
            and dataset.transform is None
            and dataset.target_transform is None
        )
        return dataset.samples[i] if only_opens_files else dataset[i]

    return item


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
