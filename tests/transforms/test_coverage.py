"""Which of torchvision's public transforms are compiled, and how closely."""

import inspect

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import Pipeline
from preprocessors.frontends.registry import LOWERINGS, SEQUENCES
from preprocessors.ops.geometry import Flip
from tests.pictures import chw, noise
from tests.transforms.tolerances import MANUAL, manual_with_table

AS_WRITTEN = {"Lambda"}
NO_TRANSFORMS = {"AutoAugmentPolicy", "Compose", "InterpolationMode", "Transform"}  # Compose is flattened


def test_every_public_transform_is_compiled_or_listed():
    public = {kind for module in (v1, v2) for _, kind in inspect.getmembers(module, inspect.isclass)}
    missing = {kind.__name__ for kind in public if kind not in LOWERINGS} - NO_TRANSFORMS
    assert missing == AS_WRITTEN, "These run as written. Compile them, or list them here."


def test_the_manual_has_the_tolerances_of_the_tests():
    assert MANUAL.read_text(encoding="utf-8") == manual_with_table(), "Run python -m tests.transforms.tolerances."


class Chain:
    def __init__(self, *members):
        self.members = members

    def __call__(self, image):
        raise AssertionError("It should have been compiled.")


class Mirror(Chain):
    pass


def test_a_frontend_needs_only_the_names_of_a_librarys_classes(monkeypatch):
    monkeypatch.setitem(SEQUENCES, f"{__name__}.Chain", lambda chain: chain.members)
    monkeypatch.setitem(LOWERINGS, f"{__name__}.Mirror", lambda mirror: Flip(axis=1, p=1.0))
    image = chw(noise(4, 5))
    assert torch.equal(Pipeline(Chain(Mirror(), v2.RandomVerticalFlip(1)))([image])[0], image.flip(1, 2))
