"""Blur, sharpness, noise, erasing and AugMix's weighted sum."""

import ctypes
import json
import mmap
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from preprocessors.frontends import lower
from preprocessors.frontends.registry import LOWERINGS
from preprocessors.gpu import tiles
from preprocessors.ops.erase import Erase, Paint
from preprocessors.ops.filters import Sharpness
from preprocessors.ops.normals import normals
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import Between
from preprocessors.ops.weighted_sum import WeightedSum
from tests.gpu.support import examples
from tests.gpu.test_compilation import python
from tests.pictures import chw, encoded, finish, noise
from tests.transforms.parity import by_reference, devices, levels_off
from tests.transforms.tolerances import allowed

versions = pytest.mark.parametrize("version", [v1, v2])
dtypes = pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
IMAGE = chw(noise(21, 37))
BATCH = torch.stack([chw(noise(21, 37, seed=i)) for i in range(4)])
ROUNDING = allowed("filter of floats")


@dataclass
class Bare:
    """An op as a transform."""

    op: object

    def __call__(self, image):
        raise AssertionError("it is native")


LOWERINGS[Bare] = lambda bare: bare.op


def mix(*branches, alpha=1.0):
    return Bare(WeightedSum(tuple(map(lower, branches)), alpha))


def each_kernel():
    erasing = v2.RandomErasing(1, value="random")
    return [v2.GaussianBlur(5), v2.RandomAdjustSharpness(2, 1), v2.GaussianNoise(), erasing, mix(None, erasing)]


kernels = pytest.mark.parametrize("transform", each_kernel(), ids=["blur", "sharpen", "noise", "erase", "blend"])


@st.composite
def batches(draw, channels=(1, 2, 3, 4), least=(1, 1)):
    """Images of different sizes. Floats go beyond 0..1, as normalised ones do."""
    count, floats = draw(st.sampled_from(channels)), draw(st.booleans())
    sizes = draw(st.lists(st.tuples(*(st.integers(side, side + 40) for side in least)), min_size=1, max_size=3))
    images = [chw(noise(*size, count, seed=i)) for i, size in enumerate(sizes)]
    return [image / 200 - 0.1 for image in images] if floats else images


def holds(device, cases, levels):
    """`cases` gives a transform and its images."""

    @settings(max_examples=100 if device == "cpu" else examples(6))
    @given(cases, st.integers(0, 99), st.sampled_from([torch.contiguous_format, torch.channels_last]))
    def check(case, seed, memory_format):
        transform, images = case
        before = [image.clone() for image in images]
        off = levels_off(transform, images, device, seed, layout="CHW", memory_format=memory_format)
        assert off <= (levels if images[0].dtype == torch.uint8 else min(levels, ROUNDING))
        assert all(map(torch.equal, images, before))

    check()


def drawn(transform, size=(21, 37), count=4000):
    (op,) = lower(transform)[0].ops
    return op.draw(np.full((count, 2), size), RowRng(np.arange(count), 1))


def alike(ours, theirs):
    return stats.ks_2samp(np.asarray(ours, np.float64), np.asarray(theirs, np.float64)).pvalue > 1e-4


@st.composite
def blurs(draw):
    down, across = draw(st.tuples(st.integers(0, 11), st.integers(0, 18)))
    sigma = draw(st.sampled_from([(0.1, 2.0), (1e-4, 1e-3), (3.0, 50.0)]))
    return v2.GaussianBlur((2 * across + 1, 2 * down + 1), sigma), draw(batches(least=(down + 1, across + 1)))


@devices
def test_blur_matches_the_reference(device):
    holds(device, blurs(), allowed("blur"))


@devices
def test_sharpness_matches_the_reference(device):
    holds(device, st.tuples(st.just(Bare(Sharpness(Between(0, 3)))), batches((1, 3))), allowed("sharpness"))


@devices
def test_noise_matches_the_reference(device):
    noises = st.builds(v2.GaussianNoise, st.floats(-0.5, 0.5), st.floats(0, 2), st.booleans())
    holds(device, st.tuples(noises, batches()), 0)


@devices
def test_erasing_matches_the_reference(device):
    erasures = st.builds(
        Erase,
        st.sampled_from([(0.02, 0.33), (0.0, 0.01), (0.7, 1.0)]),
        st.just((0.3, 3.3)),
        st.sampled_from(Paint),
        st.tuples(st.floats(-300, 300)),
    )
    holds(device, st.tuples(erasures.map(Bare), batches()), 0)


@devices
def test_the_weighted_sum_matches_the_reference(device):
    leaves = st.sampled_from([None, v2.RandomHorizontalFlip(), v2.RandomErasing(value=9), v2.GaussianNoise()])
    mixes = st.lists(leaves, min_size=1, max_size=4).map(lambda branches: mix(*branches))
    holds(device, st.tuples(mixes | st.builds(mix, mixes, leaves), batches()), 0)


@pytest.mark.gpu
@kernels
def test_the_tiles_of_a_real_gpu_meet(transform, monkeypatch):
    monkeypatch.setattr(tiles, "_tile", tiles.GPU_TILE)
    images = [chw(noise(66, 70, 1)) / 255, chw(noise(33, 5, 1)) / 255]
    assert levels_off(transform, images, "cuda", layout="CHW") < ROUNDING


@devices
def test_few_pixels_are_off_at_all(device):
    for transform in (v2.GaussianBlur(23), Bare(Sharpness(Between(0, 2)))):
        result = Pipeline(transform, seed=0, device=device)(BATCH).cpu()
        assert (result != torch.stack(list(by_reference(transform, BATCH)))).float().mean() < 0.002


@versions
@dtypes
def test_filters_mean_what_their_classes_do(version, dtype):
    image = v2.functional.to_dtype(IMAGE, dtype, scale=True)
    for step, transform in [
        ("blur", version.GaussianBlur((9, 3), 1.7)),
        ("blur", version.GaussianBlur(23, 0.6)),
        ("sharpness", version.RandomAdjustSharpness(0.3, 1)),
        ("sharpness", version.RandomAdjustSharpness(1.9, 1)),
        ("sharpness", version.RandomAdjustSharpness(5, 0)),
    ]:
        for result in (Pipeline(transform)([image])[0], by_reference(transform, [image])[0]):
            atol = allowed(step) if dtype == torch.uint8 else ROUNDING / 255
            torch.testing.assert_close(result, transform(image), atol=atol, rtol=0)


@dtypes
@pytest.mark.parametrize("clip", [True, False])
def test_noise_is_added_as_torchvision_adds_it(dtype, clip, monkeypatch):
    transform, image = v2.GaussianNoise(0.03, 0.2, clip), v2.functional.to_dtype(IMAGE, dtype, scale=True)
    params = drawn(transform, count=1)[0].tolist()
    monkeypatch.setattr(torch, "randn_like", lambda like, dtype=None: normals(params, like.shape))
    assert torch.equal(lower(transform)[0].ops[0].reference(image, params), transform(image))


@versions
@dtypes
@pytest.mark.parametrize("value", [0, 7.9, -3, (1, 2.5, 300)])
def test_erasing_paints_what_its_class_does(version, dtype, value):
    transform, image = version.RandomErasing(1, value=value, inplace=True), torch.full((3, 30, 40), 99, dtype=dtype)
    ours, theirs = Pipeline(transform)([image])[0], transform(image.clone())
    assert (image == 99).all()
    assert torch.equal(ours.flatten(1).unique(dim=1), theirs.flatten(1).unique(dim=1))


@dtypes
def test_the_weighted_sum_is_that_of_augmix(dtype, monkeypatch):
    image, augmix = v2.functional.to_dtype(IMAGE, dtype, scale=True), v2.AugMix(mixture_width=2, chain_depth=1)
    results, weights = [image.flip(1), image.flip(2)], [torch.tensor([[0.3, 0.7]]), torch.tensor([[0.25, 0.75]])]
    ours = mix(None, None).op.combine(image, results, [0.3, *(weights[1][0] * weights[0][0, 1]).tolist()])
    monkeypatch.setattr(augmix, "_sample_dirichlet", lambda _: weights.pop(0))
    monkeypatch.setattr(augmix, "_apply_image_or_video_transform", lambda *_, **__: results.pop(0))
    assert torch.equal(ours, augmix(image))


def test_sigmas_and_coins_are_drawn_as_torchvision_draws_them():
    torch.manual_seed(0)
    blur = v2.GaussianBlur(5, (0.3, 1.1))
    assert alike(drawn(blur)[:, 0], [blur.make_params([])["sigma"][0] for _ in range(2000)])
    images = IMAGE.expand(2000, -1, -1, -1)
    for transform in (v1.RandomErasing(0.3), v2.RandomErasing(0.3), v2.RandomAdjustSharpness(2, 0.3)):
        assert 0.26 < (Pipeline(transform, seed=0)(images) != images).flatten(1).any(1).float().mean() < 0.34


@pytest.mark.parametrize("size, scale", [((60, 90), (0.02, 0.33)), ((6, 40), (0.2, 0.9)), ((2, 2), (0.0, 1.0))])
def test_boxes_are_drawn_as_torchvision_draws_them(size, scale):
    torch.manual_seed(0)
    transform, image = v2.RandomErasing(1, scale), torch.zeros(1, *size)
    draws = [transform.make_params([image]) for _ in range(2000)]
    theirs = np.array([[0 if draw["v"] is None else draw[key] for key in "ijhw"] for draw in draws])
    ours = drawn(transform, size)
    assert all(alike(ours[:, i], theirs[:, i]) for i in range(4))
    assert alike(ours[:, 2] * ours[:, 3], theirs[:, 2] * theirs[:, 3])


@pytest.mark.parametrize("alpha", [1e-300, 1e-3, 0.2, 1.0, 7.5, 1e4])
def test_weights_are_dirichlet(alpha):
    weights = drawn(mix(None, None, None, alpha=alpha), count=20000)
    assert (weights >= 0).all() and np.allclose(weights.sum(axis=1), 1)
    assert np.allclose(weights.mean(axis=0), [1 / 2, 1 / 6, 1 / 6, 1 / 6], atol=0.01)
    if alpha > 0.1:  # below that, most are 0 or 1 in floating point
        assert stats.kstest(weights[:, 0], stats.beta(alpha, alpha).cdf).pvalue > 1e-4
        shares = weights[:, 2] / weights[:, 1:].sum(axis=1)
        assert stats.kstest(shares, stats.beta(alpha, 2 * alpha).cdf).pvalue > 1e-4


def test_noise_is_normal_and_uncorrelated():
    values = Pipeline(v2.GaussianNoise(0, 1, clip=False), seed=0)(torch.zeros(8, 3, 256, 256)).double()
    assert stats.kstest(values.flatten()[:200000], "norm").pvalue > 1e-4
    assert abs(values.var() - 1) < 0.005 and abs((values**4).mean() - 3) < 0.03 and 4.3 < values.abs().max() < 6.3
    for series in (values, values.abs() - values.abs().mean()):
        correlations = torch.fft.ifftn(torch.fft.fftn(series).abs() ** 2).real.flatten()
        assert (correlations[1:] / correlations[0]).abs().max() < 6.5 / values.numel() ** 0.5, "at any offset"


@devices
@kernels
def test_clips_match_the_reference(device, transform):
    clips = [tv_tensors.Video(BATCH[:2]), tv_tensors.Video(BATCH[1:, :, :9])]
    assert levels_off(transform, clips, device) <= (allowed("blur") if isinstance(transform, v2.GaussianBlur) else 0)


def test_frames_share_the_noise_of_erasing_only():
    clip = tv_tensors.Video(torch.zeros(2, 3, 20, 20))
    assert not torch.equal(*Pipeline(v2.GaussianNoise())([clip])[0])
    first, second = Pipeline(v2.RandomErasing(1, value="random"), seed=0)([clip])[0]
    assert first.any() and torch.equal(first, second)


@kernels
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_floats_take_the_reference(transform, dtype):
    result, expected = (Pipeline(transform, seed=0)((BATCH / 255).to(each)) for each in (dtype, torch.float32))
    assert result.dtype == dtype
    torch.testing.assert_close(result.float(), expected, atol=0.03, rtol=0.01)


@devices
def test_erasing_after_normalising(device):
    steps = [v2.ToImage(), v2.RandomCrop(20), *finish(), v2.RandomErasing(0.6, value=(1, 2, 3)), v2.RandomErasing(0.6)]
    transform = v2.Compose(steps)
    files = [encoded(image.permute(1, 2, 0).numpy()) for image in BATCH]
    result = Pipeline(transform, seed=1, device=device)(files).cpu()
    torch.testing.assert_close(result, torch.stack(list(by_reference(transform, BATCH, 1))))


def test_erasing_in_a_batch_too_large_for_the_cache():
    transform = v2.Compose([*finish(), v2.RandomErasing(value="random")])
    assert levels_off(transform, chw(noise(256, 256)).repeat(12, 1, 1, 1), threads=2) < ROUNDING


@devices
def test_a_nan_stays_one(device):
    image = torch.full((1, 1, 5, 6), 0.5)
    image[0, 0, 0, 0] = torch.nan
    for transform in (v2.RandomAdjustSharpness(2, 1), v2.GaussianNoise()):
        result = Pipeline(transform, seed=0, device=device)(image)[0].cpu()
        torch.testing.assert_close(result, by_reference(transform, image)[0], equal_nan=True)


@kernels
@dtypes
def test_nothing_is_read_around_an_image(transform, dtype):
    page = mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.uint8)
    for guard in (0, 2 * page):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), page, 0)
    readable = memory[page : 2 * page].view(dtype)
    for height, width in [(3, 3), (5, 7), (4, 17), (9, 33)]:
        for image in (readable[: height * width], readable[-height * width :]):
            Pipeline(transform)(image.view(1, 1, height, width))


def test_an_image_too_small_to_mirror_is_a_bad_row():
    images, transform = [IMAGE, IMAGE[:, :5, :11], IMAGE[:, :6, :12]], v2.GaussianBlur((23, 11))
    with pytest.raises(RuntimeError):
        transform(images[1])
    with pytest.raises(BadRowError, match=r"5×11.*6×12"):
        Pipeline(transform)(images)
    assert len(Pipeline(transform, on_error="skip")(images)) == 2


@pytest.mark.parametrize(
    "transform, sample, error",
    [
        (v2.RandomAdjustSharpness(-1, 1), IMAGE, ValueError),
        (v2.RandomAdjustSharpness(2, 1), IMAGE[:2], BadRowError),
        (v2.GaussianNoise(sigma=-1), IMAGE, ValueError),
        (v2.GaussianNoise(), IMAGE.short(), ValueError),
        (v2.GaussianNoise(), v2.functional.to_pil_image(IMAGE), ValueError),
        (v1.RandomErasing(1), v2.functional.to_pil_image(IMAGE), TypeError),
        (v2.RandomErasing(1, value=(1, 2)), IMAGE, BadRowError),
    ],
)
def test_what_torchvision_refuses_names_the_step(transform, sample, error):
    with pytest.raises((ValueError, TypeError, AttributeError)):
        transform(sample)
    with pytest.raises(error, match=type(transform).__name__):
        Pipeline(transform)([sample])


def test_user_code_can_be_mixed():
    ours, native = mix(None, v2.Lambda(lambda image: image.flip(-1))), mix(None, v2.RandomHorizontalFlip(1))
    assert torch.equal(Pipeline(ours, seed=0)(BATCH), Pipeline(native, seed=0)(BATCH))


@devices
@pytest.mark.parametrize("branch", [v2.CenterCrop(5), v2.Grayscale(), v2.Lambda(lambda image: image[:, :1])])
def test_branches_that_change_the_shape_cannot_be_mixed(device, branch):
    with pytest.raises(ValueError, match="shape of their input"):
        Pipeline(mix(None, branch), device=device)(BATCH)


def test_each_kernel_compiles_once_for_each_dtype_to_lean_code():
    done = python("-m", "tests.transforms.compile_filters")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    names = ["add_noise", "blur_axis", "blur_axis", "erase", "sharpen", "weighted_sum"]
    assert sorted(kernel["name"] for kernel in report) == sorted(2 * names)
    for kernel in report:
        assert kernel["registers"] <= 128 and not (kernel["stack"] or kernel["shared"] or kernel["float64"]), kernel
