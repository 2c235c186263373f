"""What `explain` finds out about the steps that run as written."""

import random
import re

import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import Pipeline, compile
from preprocessors.pipeline.rows import generators
from tests.pictures import noise


def findings(*steps, sample=None, **options):
    text = Pipeline(v2.Compose(steps), **options).explain(sample)
    return [line.strip() for line in text.split("Time as written")[1].splitlines()[1:]]


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < 0.5 else image


@pytest.mark.parametrize(
    ("step", "code"),
    [
        (ImageOps.mirror, r"RandomHorizontalFlip\(p=1\)"),
        (lambda x: ImageOps.solarize(x) if random.random() < 0.3 else x, r"RandomSolarize\(128, p=0\.[1-5]\)"),
        (blur, r"RandomApply\(\[v2.GaussianBlur\(\d+, sigma=\(0\.\d, [12]\.\d\)\)\], p=0\.[3-7]\)"),
        (lambda x: ImageEnhance.Color(x).enhance(1.4), r"ColorJitter\(saturation=\(1.4, 1.4\)\)"),
        (lambda x: x.resize((40, 30), Image.BICUBIC), r"Resize\(\(30, 40\), v2.InterpolationMode.BICUBIC\)"),
        (lambda x: x.convert("L"), r"Grayscale\(\)"),
        (lambda x: v1.functional.to_tensor(x), r"ToImage\(\), v2.ToDtype\(torch.float32, scale=True\)"),
    ],
)
def test_an_equivalent_is_found_from_the_pixels(step, code):
    (line,) = findings(v2.Resize(64), step)
    assert re.fullmatch(rf"\S+: [\d.e-]+ ms\. On the probe images it acts like v2.{code}, which has a kernel.", line)


def test_steps_on_tensors_in_branches_and_on_batches():
    scale = v2.RandomApply([lambda x: x * 2 - 1])
    nested, batched = findings(v2.CenterCrop(40), v1.ToTensor(), scale, batch_transform=lambda x: x.flip(-2))
    assert "v2.Normalize([0.5, 0.5, 0.5], [0.5, 0.5, 0.5])" in nested and "RandomVerticalFlip(p=1)" in batched


def test_a_name_is_no_evidence():
    class GaussianBlur:
        def __call__(self, image):
            return image.filter(ImageFilter.MedianFilter(5))

    (line,) = findings(v2.CenterCrop(64), GaussianBlur())
    assert re.fullmatch(r"GaussianBlur: [\d.e-]+ ms\.", line)


def test_a_base_class_and_held_transforms_are():
    class Mine(v1.RandomRotation):
        def forward(self, image):
            return super().forward(image).roll(3)

    class TwoCrops:
        def __init__(self, view):
            self.view = view

        def __call__(self, image):
            return [self.view(image), self.view(image)]

    assert "base class RandomRotation" in findings(Mine(30), sample=noise(30, 40))[0]
    assert "Put compile()" in findings(TwoCrops(v1.Compose([v1.RandomCrop(8)])))[0]
    assert "Put compile()" not in findings(TwoCrops(compile(v1.Lambda(ImageOps.flip))))[0]


def test_it_leaves_no_trace(capfd):
    seen, own = [], random.Random(0)

    def step(image):
        print("called")
        seen.append((own.random(), random.random(), torch.rand(1)))
        return image

    before = generators.snapshot([own])
    assert " ms." in findings(v2.RandomCrop(8), step)[0]
    assert generators.snapshot([own]) == before and not seen and not capfd.readouterr().out


def test_a_step_that_fails_is_reported():
    first, second = findings(abs, ImageOps.flip)
    assert first.startswith("abs: not timed. On a PIL image it raises TypeError") and "before it fails" in second
