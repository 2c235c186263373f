"""The transforms of ten public repositories, each written anew with the same steps and the same kind of wrapper."""

import functools
import random

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.models import ResNet18_Weights

from benchmarks.recipes import MEAN, STD
from preprocessors import compile

BICUBIC = T.InterpolationMode.BICUBIC
resnet_preset = ResNet18_Weights.DEFAULT.transforms


def normalized(*steps, convert=T.ToTensor, mean=MEAN, std=STD):
    return T.Compose([*steps, convert(), T.Normalize(mean, std)])


def centre(interpolation=BICUBIC, **options):
    return normalized(T.Resize(256, interpolation), T.CenterCrop(224), **options)


def crop(size=224, scale=(0.08, 1.0), interpolation=BICUBIC):
    return T.RandomResizedCrop(size, scale, interpolation=interpolation), T.RandomHorizontalFlip()


def colours():
    return T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), T.RandomGrayscale(0.2)


class Sometimes:
    def __init__(self, function, p=1.0):
        self.function, self.p = function, p

    def __call__(self, image):
        return self.function(image) if random.random() < self.p else image


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class Views:
    def __init__(self, *views):
        self.views = views

    def __call__(self, image):
        return [view(image) for view in self.views]


class Preset:
    def __init__(self, *steps):
        self.transforms = T.Compose(steps)

    def __call__(self, image):
        return self.transforms(image)


class ToTensorOnce(T.ToTensor):
    def __call__(self, image):
        return image if torch.is_tensor(image) else super().__call__(image)


def torchvision_references():
    finish = T.PILToTensor(), T.ConvertImageDtype(torch.float), T.Normalize(MEAN, STD)
    policy = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    train = Preset(*crop(176, interpolation=T.InterpolationMode.BILINEAR), policy, *finish, T.RandomErasing(0.1))
    return train, Preset(T.Resize(232), T.CenterCrop(224), *finish)


def with_timm(**options):
    from timm.data import create_transform

    options |= {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(224, is_training=True, **options), centre()


def deit_iii():
    one = T.RandomChoice([Sometimes(T.Grayscale(3)), Sometimes(ImageOps.solarize), Sometimes(blur)])
    return normalized(*crop(), one, T.ColorJitter(0.3, 0.3, 0.3)), centre()


def moco_v3():
    def view(*last):
        cropped, flip = crop(interpolation=T.InterpolationMode.BILINEAR)
        return normalized(cropped, *colours(), *(T.RandomApply([Sometimes(step)], p) for step, p in last), flip)

    return Views(view((blur, 1)), view((blur, 0.1), (ImageOps.solarize, 0.2))), centre(T.InterpolationMode.BILINEAR)


def dino():
    def view(size, scale, *last):
        return normalized(*crop(size, scale), *colours(), *(Sometimes(*each) for each in last))

    large = view(224, (0.4, 1), (blur, 1)), view(224, (0.4, 1), (blur, 0.1), (ImageOps.solarize, 0.2))
    return Views(*large, *[view(96, (0.05, 0.4), (blur, 0.5))] * 8), centre()


def open_clip():
    from open_clip import image_transform

    return image_transform(224, is_train=True), image_transform(224, is_train=False)


def diffusers():
    steps = T.Resize(512), T.RandomCrop(512), T.Lambda(lambda image: image)  # which stands for the flip that is off
    return normalized(*steps, mean=[0.5], std=[0.5]), None


def dit():
    def square(image, side=256):
        while min(image.size) >= 2 * side:
            image = image.resize((image.width // 2, image.height // 2), Image.BOX)
        factor = side / min(image.size)
        array = np.array(image.resize((round(image.width * factor), round(image.height * factor)), Image.BICUBIC))
        top, left = ((length - side) // 2 for length in array.shape[:2])
        return Image.fromarray(array[top : top + side, left : left + side])

    return normalized(T.Lambda(square), T.RandomHorizontalFlip(), mean=[0.5] * 3, std=[0.5] * 3), None


_REPOSITORIES = {  # each gives its transforms for training and for evaluation
    "torchvision": torchvision_references,
    "Swin": functools.partial(with_timm, color_jitter=0.4),
    "MAE": lambda: (normalized(*crop(scale=(0.2, 1))), centre()),
    "DeiT-III": deit_iii,
    "MoCo-v3": moco_v3,
    "DINO": dino,
    "DINOv2": lambda: (normalized(*crop(), convert=ToTensorOnce), centre(convert=ToTensorOnce)),
    "open_clip": open_clip,
    "diffusers": diffusers,
    "DiT": dit,
}
# MAE, DeiT III and DINO evaluate as Swin does, and diffusers and DiT do not evaluate.
_EVALUATED = "torchvision", "Swin", "MoCo-v3", "DINOv2", "open_clip"
BUILDERS = {
    name + use: lambda make=make, place=place: make()[place]
    for name, make in _REPOSITORIES.items()
    for place, use in enumerate(["", " eval"][: 1 + (name in _EVALUATED)])
}
HIDDEN = "torchvision", "torchvision eval", "MoCo-v3", "DINO"


def compiled_inside(transform):
    """The one edit that a class of the user's needs."""
    return Views(*map(compile, transform.views if isinstance(transform, Views) else [transform.transforms]))
