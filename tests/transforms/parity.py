"""Compare a back end with the ops' references, which are torchvision's functions on the same draws."""

import pytest
import torch

from preprocessors import Pipeline

devices = pytest.mark.parametrize("device", ["cpu", "cuda"])  # without a GPU, "cuda" is Triton's interpreter


def by_reference(transform, samples, seed=0):
    """`samples` are tensors."""
    return Pipeline(transform, seed=seed).as_reference()(samples)


def levels_off(transform, samples, device="cpu", seed=0, **options):
    """The largest difference from the reference, in uint8 levels. Shapes and dtypes must agree."""
    worst = 0.0
    results = Pipeline(transform, seed=seed, device=device, **options)(samples)
    for result, expected in zip(results, by_reference(transform, samples, seed), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        error = (result.cpu().double() - expected.double()).abs().max().item()
        assert error == error, "NaN"
        worst = max(worst, error * (1 if result.dtype == torch.uint8 else 255))
    return worst
