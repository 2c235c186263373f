"""Compile, for sm_90, whatever the colour transforms would launch, and print a JSON report. Needs no GPU."""

import json
import re

import torch
import triton
from torchvision.transforms import v2

from preprocessors.pipeline.backends import on_gpu
from tests.gpu.ahead_of_time import Hopper, compile_only, compiled, describe, launch

if __name__ == "__main__":
    triton.runtime.driver.set_active(Hopper())
    triton.JITFunction.run = compile_only
    on_gpu._resolve = lambda device: torch.device("cpu")
    for rows, channels, side in [(1, 1, 1), (16, 3, 128), (3, 3, 33)]:
        for transform in (
            v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            v2.ColorJitter(contrast=rows),
            v2.Grayscale(),
            v2.RandomInvert(1),
            v2.RandomSolarize(1 / rows, 1),
            v2.RandomPosterize(channels, 1),
            v2.RandomAutocontrast(1),
            v2.RandomEqualize(1),
            v2.RandomChannelPermutation(),
        ):
            for dtype in (torch.uint8, torch.float32):
                launch([transform], dtype, (rows, channels, side, side))
    report = [
        describe(kernel) | {"approximates": bool(re.search(r"div\.(full|approx)", kernel.asm["ptx"]))}
        for kernel in compiled.values()
    ]
    print(json.dumps([kernel for kernel in report if kernel["name"] not in ("resample", "fill_taps")]))
