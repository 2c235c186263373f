"""Any view of an array gives the pixels of its copy, and no byte outside it is read."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Pipeline
from tests.codecs.fenced import Fenced
from tests.pictures import chw, finish, noise
from tests.transforms.parity import devices

TRANSFORMS = [
    v2.RGB(),
    v2.Compose([v2.Resize((9, 20)), v2.RGB()]),
    v2.Compose([v2.RandomHorizontalFlip(1), v2.Pad(2), v2.ToDtype(torch.float32, scale=True)]),
    v2.Compose([v2.CenterCrop(3), v2.RGB(), v2.RandomInvert(1)]),
    v2.RandomInvert(1),
    v2.RandomRotation((30, 30)),
]


@devices
@pytest.mark.parametrize("channel", range(3))
@pytest.mark.parametrize("step", [v2.RGB(), v2.Grayscale(3), v2.Compose(finish())], ids=["RGB", "grey", "Normalize"])
def test_one_channel_of_a_colour_array_is_repeated(step, channel, device):
    array = Fenced().holding(noise(5, 40).tobytes()).reshape(5, 40, 3)[..., channel : channel + 1]
    (result,) = Pipeline(step, layout="HWC", device=device)([array])
    torch.testing.assert_close(result.cpu(), step(chw(array)))


def random_view(rng, fenced, dtype):
    """NCHW, with axes in any order and with any gaps, overlaps and repeats. It touches a page that faults."""
    shape = [rng.choice(sizes) for sizes in ([1, 2], [1, 1, 2, 3, 4, 5], [1, 2, 19], [1, 2, 5, 70])]
    strides, extent = [0] * 4, rng.choice([1, 1, 1, 2, 3, 4])
    for axis in rng.permutation(4) if rng.random() < 0.5 else [[1, 3, 2, 0], [3, 2, 1, 0]][rng.integers(2)]:
        strides[axis] = extent if rng.random() < 0.85 else rng.choice([0, 1, 3])
        extent *= shape[axis] + rng.choice([0, 0, 1, 2])
    fenced.at_start = rng.random() < 0.3
    memory = fenced.take(1 + np.dot(np.subtract(shape, 1), strides), dtype)
    memory[:] = rng.integers(256, size=len(memory)) if dtype is np.uint8 else rng.random(len(memory))
    return torch.from_numpy(memory).as_strided(shape, strides)


@pytest.mark.parametrize(("device", "count"), [("cpu", 1500), ("cuda", 30)])
def test_any_strides(device, count):
    rng, fenced = np.random.default_rng(0), Fenced()
    pipes = [Pipeline(transform, device=device) for transform in TRANSFORMS]
    for _ in range(count):
        view, pipe = random_view(rng, fenced, np.uint8 if rng.random() < 0.7 else np.float32), rng.choice(pipes)
        if view.shape[1] not in (1, 3) and pipe in pipes[3:5]:
            continue
        expected = pipe(torch.from_numpy(view.numpy().copy()))
        assert torch.equal(pipe(view if rng.random() < 0.5 else list(view)), expected), (view.shape, view.stride())


def test_a_view_that_negates():
    view = torch.complex(torch.ones(1, 4, 1), torch.ones(1, 4, 1)).conj().imag.as_strided((1, 4, 1), (8, 2, 1))
    assert view.is_neg() and (Pipeline(v2.RandomVerticalFlip(1))([view]) == -1).all()
