"""The settings with which each transform is timed, as functions of the picture's side."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torchvision.transforms import v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BILINEAR = v2.InterpolationMode.BILINEAR


class Case(NamedTuple):
    make: Callable | None
    runs_as: str = "kernel"  # or "copy kernel", "library call", "no work", "on targets" or "as written"
    floats: bool = False
    largest: int = 1024


def copy(make):
    return Case(make, "copy kernel")


def untimed(runs_as, *names):
    return dict.fromkeys(names, Case(None, runs_as))


CASES = {
    "Resize": Case(lambda side: v2.Resize(side * 3 // 4)),
    "RandomResizedCrop": Case(lambda side: v2.RandomResizedCrop(side * 3 // 4)),
    "RandomResize": Case(lambda side: v2.RandomResize(side // 2, side)),
    "RandomShortestSize": Case(lambda side: v2.RandomShortestSize([side // 2, side * 3 // 4], 2 * side)),
    "ScaleJitter": Case(lambda side: v2.ScaleJitter((side, side), (0.5, 1.5))),
    "CenterCrop": copy(lambda side: v2.CenterCrop(side * 3 // 4)),
    "RandomCrop": copy(lambda side: v2.RandomCrop(side, padding=4)),
    "FiveCrop": copy(lambda side: v2.FiveCrop(side * 3 // 4)),
    "TenCrop": copy(lambda side: v2.TenCrop(side * 3 // 4)),
    "Pad": copy(lambda side: v2.Pad(4)),
    "RandomZoomOut": copy(lambda side: v2.RandomZoomOut(side_range=(1, 2), p=1)),
    "RandomHorizontalFlip": copy(lambda side: v2.RandomHorizontalFlip(1)),
    "RandomVerticalFlip": copy(lambda side: v2.RandomVerticalFlip(1)),
    "RandomRotation": Case(lambda side: v2.RandomRotation(30, BILINEAR)),
    "RandomAffine": Case(lambda side: v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10)),
    "RandomPerspective": Case(lambda side: v2.RandomPerspective(0.3, p=1)),
    "ElasticTransform": Case(lambda side: v2.ElasticTransform(50.0, 3.0)),
    "ColorJitter": Case(lambda side: v2.ColorJitter(0.4, 0.4, 0.4, 0.1)),
    "RandomPhotometricDistort": Case(lambda side: v2.RandomPhotometricDistort()),
    "Grayscale": Case(lambda side: v2.Grayscale(1)),
    "RandomGrayscale": Case(lambda side: v2.RandomGrayscale(1)),
    "RandomInvert": Case(lambda side: v2.RandomInvert(1)),
    "RandomPosterize": Case(lambda side: v2.RandomPosterize(4, 1)),
    "RandomSolarize": Case(lambda side: v2.RandomSolarize(128, 1)),
    "RandomAutocontrast": Case(lambda side: v2.RandomAutocontrast(1)),
    "RandomEqualize": Case(lambda side: v2.RandomEqualize(1)),
    "RandomChannelPermutation": copy(lambda side: v2.RandomChannelPermutation()),
    "GaussianBlur": Case(lambda side: v2.GaussianBlur(23, (0.1, 2.0))),
    "RandomAdjustSharpness": Case(lambda side: v2.RandomAdjustSharpness(2, 1)),
    "GaussianNoise": Case(lambda side: v2.GaussianNoise()),
    "RandomErasing": copy(lambda side: v2.RandomErasing(1)),
    "AutoAugment": Case(lambda side: v2.AutoAugment()),
    "RandAugment": Case(lambda side: v2.RandAugment()),
    "TrivialAugmentWide": Case(lambda side: v2.TrivialAugmentWide()),
    "AugMix": Case(lambda side: v2.AugMix()),
    "ToDtype": Case(lambda side: v2.ToDtype(torch.float32, scale=True)),
    "ConvertImageDtype": Case(lambda side: v2.ConvertImageDtype(torch.float32)),
    "Normalize": Case(lambda side: v2.Normalize(MEAN, STD), floats=True),
    "JPEG": Case(lambda side: v2.JPEG((50, 90)), "library call"),
    "LinearTransformation": Case(
        lambda side: v2.LinearTransformation(torch.eye(3 * side**2), torch.zeros(3 * side**2)), "library call", True, 32
    ),
    **untimed("copy kernel", "RGB", "RandomIoUCrop"),
    **untimed("kernel, as ToDtype", "ToTensor"),
    **untimed("library call", "MixUp", "CutMix", "UniformTemporalSubsample"),
    **untimed("no work", "ToImage", "PILToTensor", "ToPureTensor", "Identity"),
    **untimed("container", "Compose", "RandomApply", "RandomChoice", "RandomOrder"),
    **untimed("as written", "Lambda"),
    **untimed("no work, or a cast", "ToPILImage"),
    **untimed("on targets", "ConvertBoundingBoxFormat", "SetClampingMode"),
    **untimed("on targets", "SanitizeBoundingBoxes", "SanitizeKeyPoints", "ClampBoundingBoxes", "ClampKeyPoints"),
}


def albumentations_cases():
    """The nearest equivalents. Their resizes do not antialias, which favours them."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    return {
        "Resize": lambda side: A.Resize(side * 3 // 4, side * 3 // 4),
        "RandomResizedCrop": lambda side: A.RandomResizedCrop((side * 3 // 4,) * 2),
        "RandomShortestSize": lambda side: A.SmallestMaxSize([side // 2, side * 3 // 4]),
        "ScaleJitter": lambda side: A.RandomScale((-0.5, 0.5), p=1),
        "CenterCrop": lambda side: A.CenterCrop(side * 3 // 4, side * 3 // 4),
        "Pad": lambda side: A.Pad(4),
        "RandomHorizontalFlip": lambda side: A.HorizontalFlip(p=1),
        "RandomVerticalFlip": lambda side: A.VerticalFlip(p=1),
        "RandomRotation": lambda side: A.Rotate(30, p=1),
        "RandomAffine": lambda side: A.Affine(
            (0.8, 1.2), (-0.1, 0.1), None, (-20, 20), (-10, 10), cv2.INTER_NEAREST, p=1
        ),
        "RandomPerspective": lambda side: A.Perspective(p=1),
        "ElasticTransform": lambda side: A.ElasticTransform(50, 3, p=1),
        "ColorJitter": lambda side: A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1),
        "Grayscale": lambda side: A.ToGray(1, p=1),
        "RandomGrayscale": lambda side: A.ToGray(3, p=1),
        "RandomInvert": lambda side: A.InvertImg(p=1),
        "RandomPosterize": lambda side: A.Posterize(4, p=1),
        "RandomSolarize": lambda side: A.Solarize(p=1),
        "RandomAutocontrast": lambda side: A.AutoContrast(method="pil", p=1),
        "RandomEqualize": lambda side: A.Equalize(p=1),
        "RandomChannelPermutation": lambda side: A.ChannelShuffle(p=1),
        "GaussianBlur": lambda side: A.GaussianBlur((23, 23), (0.1, 2.0), p=1),
        "RandomAdjustSharpness": lambda side: A.Sharpen(p=1),
        "GaussianNoise": lambda side: A.GaussNoise((0.1, 0.1), p=1),
        "RandomErasing": lambda side: A.Erasing(p=1),
        "ToDtype": lambda side: A.ToFloat(),
        "Normalize": lambda side: A.Normalize(MEAN, STD, max_pixel_value=1),
        "JPEG": lambda side: A.ImageCompression(quality_range=(50, 90), p=1),
    }
