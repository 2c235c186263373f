"""The random resizes, zoom-out, several crops, and the transforms that stay library calls."""

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from tests.pictures import chw, distinct, noise
from tests.pipeline.test_draws import drawn
from tests.transforms.parity import devices, levels_off
from tests.transforms.tolerances import allowed

IMAGE = chw(noise(21, 30))
RANDOM = [
    v2.RandomResize(10, 17),
    v2.RandomShortestSize([12, 19, 40], 50),
    v2.RandomShortestSize(15),
    v2.ScaleJitter((40, 25), (0.4, 2.0)),
    v2.RandomZoomOut((9, 8, 7), (1.0, 3.0), p=0.7),
]


@devices
@pytest.mark.parametrize("transform", RANDOM, ids=repr)
def test_pixels(transform, device):
    @settings(max_examples=30 if device == "cpu" else 2)
    @given(st.lists(st.tuples(st.integers(6, 30), st.integers(6, 30)), min_size=1, max_size=3), st.integers(0, 99))
    def check(sizes, seed):
        limit = 0 if isinstance(transform, v2.RandomZoomOut) else allowed("bilinear resize")
        assert levels_off(transform, [chw(noise(*size)) for size in sizes], device, seed) <= limit

    check()


@pytest.mark.parametrize("transform", RANDOM, ids=repr)
def test_sizes_are_distributed_as_torchvisions(transform):
    torch.manual_seed(0)
    theirs = np.array([transform(IMAGE).shape[1:] for _ in range(1500)])
    ours = np.array([image.shape[1:] for image in Pipeline(transform, seed=0)([IMAGE] * 1500)])
    for weights in ([1, 0], [0, 1], [3, -2]):
        assert stats.ks_2samp(ours @ weights, theirs @ weights, method="asymp").pvalue > 1e-3


def test_zoom_out_places_the_image_as_torchvision_does():
    torch.manual_seed(0)
    transform = v2.RandomZoomOut(p=1)
    theirs = np.array([transform.make_params([IMAGE])["padding"] for _ in range(2000)])[:, [1, 0, 3, 2]]
    for ours, expected in zip(drawn(transform, 21, 30).T, theirs.T, strict=True):
        assert stats.ks_2samp(ours, expected, method="asymp").pvalue > 1e-3


@devices
@pytest.mark.parametrize("transform", [v1.FiveCrop(8), v2.FiveCrop((21, 9)), v1.TenCrop(8, True), v2.TenCrop((6, 7))])
def test_several_crops(transform, device):
    images = [IMAGE, IMAGE[:, :, 1:]]
    batches = Pipeline(None, batch_transform=transform, device=device)(images)
    expected = default_collate(list(map(transform, images)))
    torch.testing.assert_close([batch.cpu() for batch in batches], expected, rtol=0, atol=0)
    with pytest.raises(BadRowError, match=r"Sample 1.*smaller than crops"):
        Pipeline(transform)([IMAGE, IMAGE[:, :3]])


def test_crops_reach_user_code_as_the_type_that_went_in():
    transform = v1.Compose([v1.ToPILImage(), v1.TenCrop(8), lambda crops: torch.stack([*map(v1.ToTensor(), crops)])])
    assert torch.equal(Pipeline(transform)([IMAGE])[0], transform(IMAGE))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg(channels):
    image = chw(noise(21, 30, channels))
    theirs = {v2.JPEG(quality)(image).numpy().tobytes() for quality in (40, 41, 42)}
    assert {row.numpy().tobytes() for row in Pipeline(v2.JPEG((40, 42)), seed=0)([image] * 30)} == theirs
    with pytest.raises(TypeError, match=r"JPEG.*needs uint8"):
        Pipeline(v2.JPEG(50))([image / 255])


@pytest.mark.parametrize("version", [v1, v2])
def test_linear_transformation(version):
    torch.manual_seed(0)
    linear = version.LinearTransformation(torch.randn(48, 48), torch.rand(48))
    transform = v2.Compose([v2.CenterCrop(4), v2.ToDtype(torch.float32, True), linear, v2.Pad(1)])
    torch.testing.assert_close(Pipeline(transform)([IMAGE, IMAGE.flip(0)])[1], transform(IMAGE.flip(0)))
    with pytest.raises(BadRowError, match="3×21×30 is not the matrix's 48 values"):
        Pipeline(linear)([IMAGE / 255])


def test_temporal_subsampling():
    clips = [tv_tensors.Video(torch.stack([chw(noise(9, 9, seed=i)) for i in range(count)])) for count in (7, 12)]
    transform = v2.Compose([v2.UniformTemporalSubsample(4), v2.Resize(5), v2.ToDtype(torch.float32, True)])
    result = Pipeline(transform)(clips)
    torch.testing.assert_close(result, torch.stack([transform(clip) for clip in clips]))
    assert distinct(result[0]) == 4
    with pytest.raises(ValueError, match="needs clips"):
        Pipeline(transform)([IMAGE])


def test_rgb():
    grey = noise(5, 6)[..., 0]
    assert torch.equal(Pipeline(v2.RGB())([PIL.Image.fromarray(grey)])[0], v2.RGB()(chw(grey)))
    assert torch.equal(Pipeline(v2.RGB())([IMAGE])[0], IMAGE)
