"""The benchmark's workloads. Each ends in normalised float32 images of 3 × 224 × 224."""

from torchvision.transforms import InterpolationMode, v2

from preprocessors.cli.demo import MEAN, STD, TRAIN

__all__ = ["MEAN", "RECIPES", "STD"]

_to_image, _crop, _flip, *_normalise = TRAIN.transforms
_AUGMENTATIONS = {
    "train": [_crop, _flip],
    "eval": [v2.Resize(256), v2.CenterCrop(224)],
    "randaugment": [_crop, _flip, v2.RandAugment(num_ops=2, magnitude=9, interpolation=InterpolationMode.BILINEAR)],
    "simclr": [
        _crop,
        _flip,
        v2.RandomApply([v2.ColorJitter(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2)], p=0.8),
        v2.RandomGrayscale(p=0.2),
        v2.RandomApply([v2.GaussianBlur(kernel_size=23, sigma=(0.1, 2.0))], p=0.5),
    ],
}
RECIPES = {name: v2.Compose([_to_image, *steps, *_normalise]) for name, steps in _AUGMENTATIONS.items()}
