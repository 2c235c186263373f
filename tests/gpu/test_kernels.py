"""The Triton kernels against torchvision itself, on a GPU or else under the interpreter."""

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from preprocessors.images import HEIGHT
from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline.planning.fuse import Pass
from preprocessors.pipeline.planning.job import Job
from preprocessors.pipeline.rows.samples import as_pixels
from tests.gpu.support import assert_same, examples, needs_cuda, on_gpu
from tests.pictures import MEAN, STD, chw, distinct, encoded, evaluation, finish, noise, train
from tests.pipeline.test_pixels import by_torchvision, copies, images, layouts, levels_apart, resizes
from tests.transforms.tolerances import allowed, allowed_for_resize

FILTERS = [Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BILINEAR, Mode.BICUBIC]


def both(steps, image, **options):
    expected = by_torchvision(steps, image)
    try:
        return on_gpu(v2.Compose(steps), [image], **options), expected
    except BadRowError as error:  # torchvision keeps padding that was added while trimming everything
        assume("leaves no pixels" not in str(error))
        raise


@settings(max_examples=examples(15))
@given(images(), st.lists(copies, min_size=1, max_size=4), layouts())
def test_copies_are_exact(image, steps, memory_format):
    result, expected = both(steps, image, memory_format=memory_format)
    assert torch.equal(result[0], expected)
    assert result.is_contiguous(memory_format=memory_format)


@settings(max_examples=examples(20))
@given(images(), st.lists(copies, max_size=2), resizes, st.lists(copies, max_size=2), layouts())
def test_one_resize_among_copies(image, before, resize, after, memory_format):
    result, expected = both([*before, resize, *after], image, memory_format=memory_format)
    assert levels_apart(result[0], expected) <= allowed_for_resize(resize.interpolation)


@settings(max_examples=examples(10))
@given(images(channels=(1, 3)), st.lists(st.one_of(copies, resizes), max_size=3), st.integers(0, 3), st.booleans())
def test_geometry_on_floats(image, steps, place, float_source):
    steps = [v2.ToDtype(torch.float32, scale=True), *steps[:place], v2.Normalize(MEAN, STD), *steps[place:]]
    result, expected = both(steps, image / 255 if float_source else image)
    assert levels_apart(result[0], expected) <= 2e-5 * max(expected.abs().max().item(), 5)  # as on the CPU


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", FILTERS)
def test_every_filter_on_a_mirrored_batch_of_mixed_sizes(mode, antialias):
    batch = [chw(noise(*size)) for size in [(1, 1), (2, 53), (21, 14)]]
    steps = [v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.Resize((14, 21), mode, antialias=antialias)]
    transform = v2.Compose(steps)
    result = on_gpu(transform, batch)
    assert levels_apart(result, torch.stack([transform(image) for image in batch])) <= allowed_for_resize(mode)
    assert torch.equal(result, Pipeline(transform)(batch))


@pytest.mark.parametrize("border", ["constant", "edge", "reflect", "symmetric"])
def test_every_border_even_wider_than_the_image(border):
    batch, pad = [PIL.Image.fromarray(noise(*size)) for size in [(1, 1), (3, 4)]], v2.Pad(11, (1, 2, 3), border)
    assert_same(on_gpu(pad, batch), [chw(np.asarray(pad(image))) for image in batch])


def test_an_axis_of_several_blocks():
    image, transform = chw(noise(2, 290)), v2.Resize((3, 300))
    assert levels_apart(on_gpu(transform, [image])[0], transform(image)) <= allowed("bilinear resize")


@pytest.mark.parametrize("size", [(941, 10), (10, 941), pytest.param((941, 941), marks=needs_cuda)])
def test_a_steep_shrink(size):
    image, transform = chw(noise(*size)), v2.Resize((10, 10))
    assert levels_apart(on_gpu(transform, [image])[0], transform(image)) <= allowed("bilinear resize")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_the_float32_result_rounded_once(dtype):
    batch = torch.randn(1, 3, 20, 30, generator=torch.Generator().manual_seed(0))
    batch[0, 0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1 + 2**-8])
    torch.testing.assert_close(on_gpu(v2.ToDtype(dtype), batch), batch.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("recipe", [train(), evaluation()])
def test_one_seed_gives_the_draws_and_pixels_of_the_cpu(recipe):
    samples = [encoded(noise(70, 90), "JPEG"), encoded(noise(31, 20)), PIL.Image.fromarray(noise(30, 41)), noise(1, 1)]
    assert_same(on_gpu(recipe, samples, seed=3), Pipeline(recipe, seed=3)(samples))


def test_each_row_has_its_own_draw():
    assert distinct(on_gpu(train(), chw(noise(20, 20)).expand(4, -1, -1, -1), seed=0)) == 4


def test_grey_files_spread_over_the_channels_of_normalize():
    transform, files = v2.Compose([v2.ToImage(), v2.CenterCrop(9), *finish()]), [encoded(noise(12, 14))]
    assert_same(on_gpu(transform, files, mode="L"), Pipeline(transform, mode="L")(files))


def test_draft_reads_the_reduced_grid():
    files = [encoded(noise(203, 301), "JPEG"), encoded(noise(40, 40))]
    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomResizedCrop(29, (0.5, 1))])
    result = on_gpu(transform, files, seed=0, draft=True)
    assert torch.equal(result, Pipeline(transform, seed=0, draft=True)(files))
    assert not torch.equal(result, Pipeline(transform, seed=0)(files))


def test_a_window_larger_than_its_view_reads_nothing_outside(monkeypatch):
    pipe = Pipeline(None, device="cuda")
    image = torch.zeros(1, 1, 9, 4, dtype=torch.uint8, device=pipe.result_device)
    image[:, :, 3:] = 255
    pixels, form = as_pixels(image), Form(Kind.TENSOR, torch.uint8, 1)
    job = Job([Pass(form)], (form, form), pixels.sizes, None, False, False)
    pixels.views[:, HEIGHT] = 3
    monkeypatch.setattr(pipe._backend, "_fetch", lambda images, launch: (images, []))  # an upload would refuse it
    assert not pipe._backend.run(pixels, job)[0].any()


@pytest.mark.parametrize("layout", [lambda pixels: chw(pixels).contiguous(), np.asarray], ids=["planar", "interleaved"])
def test_every_number_of_taps_that_has_code_of_its_own_and_more(layout):
    batch = [layout(noise(3 + 2 * i, width, seed=i)) for i, width in enumerate([9, 7, 13, 17, 21, 26, 30, 35])]
    transform = v2.Compose([v2.ToImage(), v2.Resize((6, 9))])
    assert torch.equal(on_gpu(transform, batch), Pipeline(transform)(batch))


def test_a_nan_stays_out_of_the_other_lines_of_its_band():
    image = torch.rand(1, 16, 5, generator=torch.Generator().manual_seed(0))
    image[0, 0] = torch.nan
    transform = v2.Resize((8, 5))
    torch.testing.assert_close(on_gpu(transform, [image])[0], transform(image), equal_nan=True)


def test_pillow_filters_some_images_vertically_first():
    batch = [PIL.Image.fromarray(noise(*size)) for size in [(330, 3), (9, 9)]]
    transform = v2.Compose([v2.Resize((7, 5), Mode.BICUBIC), v2.Pad([1, 2, 3, 0], (4, 5, 6)), v2.PILToTensor()])
    result = on_gpu(transform, batch)
    assert torch.equal(result, Pipeline(transform)(batch))
    assert levels_apart(result, torch.stack([*map(transform, batch)])) <= allowed_for_resize(Mode.BICUBIC)
