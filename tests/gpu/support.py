import contextlib

import pytest
import torch

from preprocessors import Pipeline
from preprocessors.pipeline.backends.on_gpu import INTERPRETED

needs_cuda = pytest.mark.skipif(INTERPRETED, reason="needs a real GPU, not Triton's interpreter")
needs_two_gpus = pytest.mark.skipif(INTERPRETED or torch.cuda.device_count() < 2, reason="needs two GPUs")
_modes = ["default"]


@contextlib.contextmanager
def waiting(allowed):
    """Unless it is allowed, torch raises where the host would wait for the GPU."""
    _modes.append("default" if allowed else "error")
    torch.cuda.set_sync_debug_mode(_modes[-1])
    try:
        yield
    finally:
        _modes.pop()
        torch.cuda.set_sync_debug_mode(_modes[-1])


def examples(count):
    """The interpreter is slow, so a real GPU gets more."""
    return count if INTERPRETED else 10 * count


def on_gpu(transform, samples, **options):
    pipe = Pipeline(transform, device="cuda", **options)
    result = pipe(samples)
    assert all(image.device == pipe.result_device for image in result)
    return result.cpu() if isinstance(result, torch.Tensor) else [image.cpu() for image in result]


def assert_same(actual, expected):
    """Bytes are equal. Floats differ by their rounding, as only some processors fuse a multiply and an add."""
    assert type(actual) is type(expected) and len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a.cpu(), b.cpu())
