"""PIL images with an alpha channel, against torchvision on the same PIL image."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from preprocessors.codecs import encode_16_bit_png
from tests.pictures import chw, encoded, noise
from tests.transforms.parity import devices
from tests.transforms.tolerances import allowed


@devices
@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
def test_equals_torchvision(library, channels, device):
    image = Image.fromarray(noise(20, 24, channels))
    for step in [
        library.Resize(9),
        library.Resize((30, 31), v2.InterpolationMode.BICUBIC),
        library.Resize((20, 24)),
        library.Resize((7, 7), v2.InterpolationMode.NEAREST),
        library.Compose([library.CenterCrop(12), library.Resize(7), library.RandomHorizontalFlip(1), library.Pad(1)]),
        library.ColorJitter(brightness=(0.5, 0.5)),
        library.ColorJitter(contrast=(1.5, 1.5)),
        library.ColorJitter(saturation=(0.25, 0.25)),
        library.ColorJitter(hue=(0.25, 0.25)),
        library.RandomApply([library.ColorJitter(brightness=(2, 2))], 1),
        library.RandomAdjustSharpness(2, 1),
        library.Grayscale(1),
        library.Grayscale(3),
    ]:
        transform = library.Compose([step, library.PILToTensor()])
        assert torch.equal(Pipeline(transform, device=device)([image])[0].cpu(), transform(image)), step


def test_a_file_is_a_pil_image_only_before_its_conversion():
    pixels, resize = noise(20, 24, 4), v2.Resize(9)
    before, after = (
        Pipeline(v2.Compose(steps), mode="RGBA")([encoded(pixels)])[0]
        for steps in ([resize, v2.ToImage()], [v2.ToImage(), resize])
    )
    assert torch.equal(before, chw(np.asarray(resize(Image.fromarray(pixels)))))
    torch.testing.assert_close(after, resize(chw(pixels)), atol=allowed("bilinear resize"), rtol=0)


def test_transparent_colours_do_not_bleed_at_16_bits():
    pixels = np.array([[[65535, 0, 0, 0], [0, 1234, 0, 65535]]], np.uint16)
    image = Pipeline(v1.Compose([v1.Resize((1, 1)), v1.ToTensor()]), mode="RGBA")([encode_16_bit_png(pixels)])
    torch.testing.assert_close(image.ravel() * 65535, torch.tensor([0, 1234, 0, 32767.5]))


def test_tensors_with_alpha_are_still_refused_as_by_torchvision():
    with pytest.raises(BadRowError, match="4 channels, not 1 or 3"):
        Pipeline(v2.ColorJitter(0.4))([chw(noise(9, 9, 4))])


def test_targets_follow_a_resize_by_alpha():
    transform = v2.Compose([v2.Resize((10, 6)), v2.ColorJitter(brightness=(2, 2)), v2.ToImage()])
    sample = {
        "image": Image.fromarray(noise(20, 24, 4)),
        "boxes": tv_tensors.BoundingBoxes([[4.0, 4, 16, 16]], format="XYXY", canvas_size=(20, 24)),
        "mask": tv_tensors.Mask(chw(noise(20, 24, 1))),
    }
    pipe = Pipeline(transform)
    results, records = pipe([sample], return_params=True)
    for (result,) in (results, pipe([sample], params=records)):
        torch.testing.assert_close(result, transform(sample), atol=0, rtol=0)
