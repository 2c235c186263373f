"""Which of torchvision's public transforms are compiled, and how closely."""

import inspect

from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.registry import LOWERINGS
from tests.transforms.tolerances import MANUAL, manual_with_table

AS_WRITTEN = {"Lambda", "ToPILImage"}  # the user's own code, and the hand-over to it
NO_TRANSFORMS = {"AutoAugmentPolicy", "Compose", "InterpolationMode", "Transform"}  # Compose is flattened


def test_every_public_transform_is_compiled_or_listed():
    public = {kind for module in (v1, v2) for _, kind in inspect.getmembers(module, inspect.isclass)}
    missing = {kind.__name__ for kind in public if kind not in LOWERINGS} - NO_TRANSFORMS
    assert missing == AS_WRITTEN, "These run as written. Compile them, or list them here."


def test_the_manual_has_the_tolerances_of_the_tests():
    assert MANUAL.read_text(encoding="utf-8") == manual_with_table(), "Run python -m tests.transforms.tolerances."
