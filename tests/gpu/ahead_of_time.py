"""Compile, for sm_90, whatever some pipelines would launch, and print a JSON report. Needs no GPU.

It goes through Triton's own dispatch, so it sees the specialisations that a real launch would get.
"""

import json
import re
import subprocess
import tempfile

import torch
import triton
from torchvision import transforms as v1
from torchvision.transforms import v2
from triton.backends.compiler import GPUTarget

from preprocessors import Pipeline
from preprocessors.pipeline.backends import on_gpu

compiled = {}


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(self, *args, warmup, run=triton.JITFunction.run, **options):
    kernel = run(self, *args, warmup=True, **options)
    compiled[id(kernel)] = kernel


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "name": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "float64": ".f64" in kernel.asm["ptx"],
        "fused_float64": "fma.rn.f64" in kernel.asm["ptx"],
    }


def launch(steps, dtype=torch.uint8, shape=(2, 3, 40, 50), **options):
    Pipeline(v2.Compose(steps), device="cuda", **options)(torch.zeros(shape, dtype=dtype))


def every_variant(channels):
    resize, shape = v2.Resize((9, 9)), (2, channels, 40, 50)
    launch([resize], shape=shape)
    launch([v1.Resize((9, 9), v1.InterpolationMode.BICUBIC)], shape=shape)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        cast = v2.ToDtype(dtype, scale=True)
        launch([resize, cast], shape=shape)
        launch([cast, resize], shape=shape)
        launch([resize, cast], torch.float32, shape)


def many_sizes():
    for rows, height, width, size in [
        (2, 40, 50, 9),
        (1, 1, 1, 1),
        (16, 16, 16, 16),
        (3, 941, 33, 512),
        (32, 7, 9, 33),
    ]:
        for mode in ("nearest", "bilinear", "bicubic"):
            for steps in ([v2.Resize(size, mode, antialias=rows > 2)], [v2.Pad(rows, padding_mode="edge")]):
                for memory_format in (torch.contiguous_format, torch.channels_last):
                    launch(steps, shape=(rows, 3, height, width), memory_format=memory_format)


def stand_in_for_a_gpu():
    triton.runtime.driver.set_active(Hopper())
    triton.JITFunction.run = compile_only
    on_gpu._resolve = lambda device: torch.device("cpu")


if __name__ == "__main__":
    stand_in_for_a_gpu()
    many_sizes()
    report = {"for_sizes": [describe(kernel) for kernel in compiled.values()]}
    every_variant(channels=1)
    every_variant(channels=3)
    print(json.dumps(report | {"for_types": [describe(kernel) for kernel in compiled.values()]}))
