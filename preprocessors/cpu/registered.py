"""Call a user's function on images that lie between two kernels."""

import ctypes

import numpy as np
import torch

from preprocessors.ops.pixels import Kernel, Work


def bind(work: Work) -> Kernel:
    dtype, channels = np.dtype(np.uint8 if work.form.dtype == torch.uint8 else np.float32), work.form.channels
    sources, targets, params = work.sources[:, :3].tolist(), work.targets[:, :3].tolist(), work.params.tolist()

    def array(scratch: int, address: int, height: int, width: int) -> np.ndarray:
        memory = ctypes.c_uint8 * (channels * height * width * dtype.itemsize)
        at = address if address > 0 else scratch - address
        return np.ctypeslib.as_array(memory.from_address(at)).view(dtype).reshape(channels, height, width)

    def run(scratch: int, start: int, stop: int) -> None:
        for row in range(start, stop):
            work.op.apply(array(scratch, *sources[row]), params[row], array(scratch, *targets[row]))

    return run
