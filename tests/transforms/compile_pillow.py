"""Compile, for sm_90, the kernels that follow Pillow, and print a JSON report. Needs no GPU."""

import json

import PIL.Image
from timm.data import auto_augment
from torchvision.transforms import v2

from preprocessors import Pipeline
from tests.gpu.ahead_of_time import compiled, describe, stand_in_for_a_gpu

if __name__ == "__main__":
    stand_in_for_a_gpu()
    names = "Rotate", "AutoContrast", "SolarizeAdd", "Sharpness", "GaussianBlur"
    steps = [auto_augment.AugmentOp(name, 1, 5, {"interpolation": mode}) for name in names for mode in (2, 3)]
    steps += [
        v2.ColorJitter(1, 1, 1, 0.1),
        v2.Resize(9, "lanczos"),
        auto_augment.AugMixAugment(steps[:1], blended=True),
    ]
    Pipeline(v2.Compose(steps), device="cuda")([PIL.Image.new("RGB", (33, 16))] * 2)
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))
