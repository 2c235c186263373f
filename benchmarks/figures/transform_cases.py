"""The settings with which each transform is timed, as functions of the picture's side."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torchvision.transforms import v2

from benchmarks.recipes import MEAN, STD

BILINEAR = v2.InterpolationMode.BILINEAR


class Case(NamedTuple):
    make: Callable
    floats: bool = False


CASES = {
    "Resize": Case(lambda side: v2.Resize(side * 3 // 4)),
    "RandomResizedCrop": Case(lambda side: v2.RandomResizedCrop(side * 3 // 4)),
    "RandomResize": Case(lambda side: v2.RandomResize(side // 2, side)),
    "RandomShortestSize": Case(lambda side: v2.RandomShortestSize([side // 2, side * 3 // 4], 2 * side)),
    "ScaleJitter": Case(lambda side: v2.ScaleJitter((side, side), (0.5, 1.5))),
    "CenterCrop": Case(lambda side: v2.CenterCrop(side * 3 // 4)),
    "RandomCrop": Case(lambda side: v2.RandomCrop(side, padding=4)),
    "FiveCrop": Case(lambda side: v2.FiveCrop(side * 3 // 4)),
    "TenCrop": Case(lambda side: v2.TenCrop(side * 3 // 4)),
    "Pad": Case(lambda side: v2.Pad(4)),
    "RandomZoomOut": Case(lambda side: v2.RandomZoomOut(side_range=(1, 2), p=1)),
    "RandomHorizontalFlip": Case(lambda side: v2.RandomHorizontalFlip(1)),
    "RandomVerticalFlip": Case(lambda side: v2.RandomVerticalFlip(1)),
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
    "RandomChannelPermutation": Case(lambda side: v2.RandomChannelPermutation()),
    "GaussianBlur": Case(lambda side: v2.GaussianBlur(23, (0.1, 2.0))),
    "RandomAdjustSharpness": Case(lambda side: v2.RandomAdjustSharpness(2, 1)),
    "GaussianNoise": Case(lambda side: v2.GaussianNoise()),
    "RandomErasing": Case(lambda side: v2.RandomErasing(1)),
    "AutoAugment": Case(lambda side: v2.AutoAugment()),
    "RandAugment": Case(lambda side: v2.RandAugment()),
    "TrivialAugmentWide": Case(lambda side: v2.TrivialAugmentWide()),
    "AugMix": Case(lambda side: v2.AugMix()),
    "ToDtype": Case(lambda side: v2.ToDtype(torch.float32, scale=True)),
    "ConvertImageDtype": Case(lambda side: v2.ConvertImageDtype(torch.float32)),
    "Normalize": Case(lambda side: v2.Normalize(MEAN, STD), floats=True),
}
