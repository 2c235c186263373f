"""What `timm.data.create_transform` returns."""

import random

import numpy as np
import PIL.Image
import pytest
import torch
from scipy import stats

from preprocessors import Pipeline
from tests.pictures import STD, noise
from tests.transforms.tolerances import allowed

data = pytest.importorskip("timm.data")
IMAGE = PIL.Image.fromarray(noise(12, 17)).resize((85, 60))


@pytest.mark.parametrize("size", [32, (3, 24, 40)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_evaluation(crop_mode, size):
    transform = data.create_transform(size, crop_mode=crop_mode, interpolation="bicubic")
    pipe = Pipeline(transform)
    assert "as written" not in pipe.explain()
    assert (pipe([IMAGE])[0] - transform(IMAGE)).abs().max() <= (allowed("bicubic resize") + 0.001) / 255 / min(STD)


@pytest.mark.parametrize(
    "options",
    [
        {"interpolation": "random", "color_jitter": 0.4, "grayscale_prob": 0.2},
        {"re_prob": 0.8, "re_mode": "pixel", "re_count": 2, "color_jitter": None},
        {"re_prob": 0.8, "re_mode": "rand", "color_jitter": None},
    ],
)
def test_training(options):
    transform = data.create_transform(24, is_training=True, **options)
    pipe = Pipeline(transform, seed=0)
    assert "as written" not in pipe.explain()
    random.seed(0)
    torch.manual_seed(0)
    ours, theirs = pipe([IMAGE] * 600), torch.stack([transform(IMAGE) for _ in range(600)])
    for measure in (np.mean, np.std):
        assert stats.ks_2samp(*(measure(each.numpy(), (1, 2, 3)) for each in (ours, theirs))).pvalue > 1e-3


def test_its_pil_policies_run_as_written_between_fused_steps():
    pipe = Pipeline(data.create_transform(24, is_training=True, auto_augment="rand-m9-mstd0.5"))
    assert "as written: RandAugment" in pipe.explain() and "receives a PIL image" in pipe.explain()
    assert pipe([IMAGE] * 4).shape == (4, 3, 24, 24)
