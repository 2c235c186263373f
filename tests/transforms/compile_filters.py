"""Compile the filters' kernels for sm_90, at many sizes and settings, and print a JSON report."""

import json

import torch
from torchvision.transforms import v2

from tests.gpu.ahead_of_time import compiled, describe, launch, stand_in_for_a_gpu
from tests.transforms.test_filters import each_kernel, mix

stand_in_for_a_gpu()
others = [v2.GaussianBlur(29), v2.GaussianNoise(1, 1, clip=False), v2.RandomErasing(1), mix(*[None] * 15)]
for dtype in (torch.uint8, torch.float32):
    for shape in [(1, 1, 16, 16), (16, 3, 40, 512), (3, 3, 941, 33)]:
        for transform in each_kernel() + others:
            launch([transform], dtype, shape)
print(json.dumps([describe(kernel) for kernel in compiled.values() if kernel.name not in ("fill_taps", "resample")]))
