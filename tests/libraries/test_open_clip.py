import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import Pipeline
from preprocessors.frontends.registry import lower
from tests.pictures import encoded, noise
from tests.transforms.tolerances import allowed

clip = pytest.importorskip("open_clip.transform")


@pytest.mark.parametrize("size", [24, (18, 25)])
@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@settings(max_examples=10)
@given(height=st.integers(9, 80), width=st.integers(9, 80), colours=st.sampled_from(["RGB", "L"]))
def test_evaluation_gives_its_pixels(size, mode, height, width, colours):
    transform = clip.image_transform(size, is_train=False, resize_mode=mode, fill_color=9)
    pipe, picture = Pipeline(transform), PIL.Image.fromarray(noise(height, width)).convert(colours)
    assert not pipe.plan().calls
    error = (allowed("bicubic resize") + 0.01) / 255 / min(clip.OPENAI_DATASET_STD)
    torch.testing.assert_close(pipe([picture])[0], transform(picture), rtol=0, atol=error)


def test_training_jitters_and_greys_as_often():
    options = {"color_jitter": (0.4, 0.4, 0.4, 0.1), "color_jitter_prob": 0.7, "gray_scale_prob": 0.25}
    transform = clip.image_transform(8, is_train=True, mean=0.0, std=1.0, aug_cfg=options)
    transform.transforms.insert(1, clip._convert_to_rgb)
    pipe = Pipeline(transform, seed=0)
    assert not pipe.plan().calls
    pixels = pipe([PIL.Image.new("RGB", (9, 9), (150, 90, 40))] * 2000)[:, :, 0, 0].mul(255).round()
    assert (pixels.std(1) == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert (pixels == torch.tensor([150, 90, 40])).all(1).float().mean() == pytest.approx(0.3 * 0.75, abs=0.03)


def test_a_version_with_other_settings_runs_as_written():
    step = clip.gray_scale(1.0)
    del step.transf
    assert "not as expected" in Pipeline(step).explain()


@pytest.mark.parametrize("tv", [v1, v2])
def test_subclasses_with_only_an_init_are_compiled(tv):
    class Crop(tv.RandomCrop):
        """A docstring and a new constant change nothing."""

        SIDE = 12

        def __init__(self):
            super().__init__(self.SIDE, padding=(1, 0, 3, 4))

    class Convert(v1.ToTensor):
        pass

    class Recipe(tv.Compose):
        def __init__(self):
            super().__init__([Crop(), Convert()])

    pipe = Pipeline(Recipe())
    assert not pipe.plan().calls
    torch.testing.assert_close(pipe([encoded(noise(8, 8))])[0], Recipe()(PIL.Image.fromarray(noise(8, 8))))


@pytest.mark.parametrize("tv", [v1, v2])
@pytest.mark.parametrize("name", ["AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"])
def test_a_subclass_of_a_policy_has_its_bases_table_whatever_its_name(tv, name):
    base = getattr(tv, name)
    for own_name in "Mine", "RandAugment":
        assert lower(type(own_name, (base,), {})())[0].ops == lower(base())[0].ops


def test_a_mixin_or_a_property_is_an_override():
    class Twice:
        def forward(self, image):
            return super().forward(super().forward(image))

    class Mixed(Twice, v1.Pad):
        pass

    class Moody(v1.Resize):
        size = property(lambda self: int(torch.randint(4, 9, ())), lambda self, size: None)

    class Choosy(v2.RandomInvert):
        def __init__(self):
            super().__init__()
            self._transformed_types = (PIL.Image.Image,)

    assert all(Pipeline(step).plan().calls for step in (Mixed(1), Moody(4), Choosy()))
