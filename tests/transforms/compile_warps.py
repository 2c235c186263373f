"""Compile, for sm_90, whatever the warps would launch, and print a JSON report. Needs no GPU."""

import json

import torch
from torchvision.transforms import v2

from preprocessors import Pipeline
from tests.gpu.ahead_of_time import compiled, describe, stand_in_for_a_gpu

if __name__ == "__main__":
    stand_in_for_a_gpu()
    for rows, channels, side in [(1, 1, 16), (16, 3, 33), (3, 4, 512)]:
        image = torch.zeros(channels, side, side + 1, dtype=torch.uint8)
        for options in ({"interpolation": "nearest", "fill": None}, {"interpolation": "bilinear", "fill": rows}):
            for transform in (
                v2.RandomRotation(9, expand=True, **options),
                v2.RandomPerspective(p=1, **options),
                v2.ElasticTransform(9, 1, **options),
            ):
                for sample in (image, image.float()):
                    Pipeline(transform, device="cuda")([sample] * rows)
                Pipeline(v2.Compose([transform, v2.PILToTensor()]), device="cuda")([v2.ToPILImage()(image)] * rows)
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))
