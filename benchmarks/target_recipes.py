"""torchvision's reference recipes for detection and segmentation, and the nearest that Albumentations has."""

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.recipes import MEAN, STD

_GREY = 123, 117, 104
_FILL = {tv_tensors.Image: _GREY, "others": 0}
_DETECTION_END = [
    v2.ConvertBoundingBoxFormat("XYXY"),
    v2.SanitizeBoundingBoxes(),
    v2.ToDtype(torch.float32, scale=True),
]

_STEPS = {
    "ssd": [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(_FILL),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        *_DETECTION_END,
    ],
    # The reference's FixedSizeCrop is no part of torchvision, and RandomCrop stands in for it.
    "lsj": [
        v2.ScaleJitter((1024, 1024)),
        v2.RandomCrop(1024, pad_if_needed=True, fill=_FILL),
        v2.RandomHorizontalFlip(),
        *_DETECTION_END,
    ],
    "segmentation": [
        v2.RandomResize(260, 1040),
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True),
        v2.Normalize(MEAN, STD),
    ],
}
RECIPES = {name: v2.Compose([v2.ToImage(), *steps]) for name, steps in _STEPS.items()}
TARGETS = {"ssd": ("boxes", "labels"), "lsj": ("boxes", "labels", "masks"), "segmentation": ("classes",)}


def for_albumentations(recipe: str):
    import albumentations as A

    if recipe == "segmentation":
        crop = A.RandomCrop(480, 480, pad_if_needed=True, fill_mask=255)
        return A.Compose(
            [
                A.SmallestMaxSize(list(range(260, 1040))),
                A.HorizontalFlip(),
                crop,
                A.Normalize(MEAN, STD),
                A.ToTensorV2(),
            ]
        )
    if recipe == "lsj":
        steps = [A.LongestMaxSize(list(range(102, 2048))), A.RandomCrop(1024, 1024, pad_if_needed=True, fill=_GREY)]
    else:  # it has no zoom-out and no crop by overlap, so these make pictures of about the same sizes, with less search
        steps = [
            A.ColorJitter(0.125, 0.5, 0.5, 0.05),
            A.ChannelShuffle(),
            A.CropAndPad(percent=(0.0, 1.0), keep_size=False, sample_independently=False, fill=_GREY, p=0.5),
            A.RandomCropFromBorders(0.3, 0.3, 0.3, 0.3, p=0.7),
        ]
    boxes = A.BboxParams("pascal_voc", label_fields=["numbers"], clip=True, filter_invalid_bboxes=True)
    return A.Compose([*steps, A.HorizontalFlip(), A.ToFloat(), A.ToTensorV2()], bbox_params=boxes)
