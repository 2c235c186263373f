"""A trained model must not notice the difference: TVPREP_PHOTOS=FOLDER pytest -s release_tests/test_accuracy.py"""

import os

import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import transforms

from preprocessors import Pipeline
from preprocessors.sources import open_source

timm = pytest.importorskip("timm", reason="needs the bench extra")
PHOTOS = os.environ.get("TVPREP_PHOTOS")


@pytest.mark.skipif(not PHOTOS, reason="needs a folder of photos in TVPREP_PHOTOS")
@torch.inference_mode()
def test_resnet18_gives_the_same_classes():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config = model.pretrained_cfg
    transform = transforms.Compose(
        [
            transforms.Resize(int(224 / config["crop_pct"]), transforms.InterpolationMode(config["interpolation"])),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )
    pipeline = Pipeline(transform)
    assert "as written" not in pipeline.explain()

    paths, same = open_source(PHOTOS).paths.to_pylist(), 0
    for start in range(0, len(paths), 32):
        batch = paths[start : start + 32]
        images = [PIL.ImageOps.exif_transpose(PIL.Image.open(path)).convert("RGB") for path in batch]
        expected = model(torch.stack([transform(image) for image in images])).argmax(1)
        same += int((model(pipeline(batch)).argmax(1) == expected).sum())
    print(f"The same top-1 class for {same} of {len(paths)} photos.")
    assert same >= 0.99 * len(paths)


@pytest.mark.skipif(not PHOTOS, reason="needs a folder of photos in TVPREP_PHOTOS")
@torch.inference_mode()
def test_dinov2_gives_the_same_embeddings():
    transformers = pytest.importorskip("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    pipeline = Pipeline(processor)
    assert "as written" not in pipeline.explain()

    paths, least, identical = open_source(PHOTOS).paths.to_pylist(), 1.0, 0
    for path in paths:
        image = PIL.ImageOps.exif_transpose(PIL.Image.open(path)).convert("RGB")
        both = torch.cat([processor(image, return_tensors="pt")["pixel_values"], pipeline([path])])
        identical += torch.allclose(*both, rtol=0, atol=1e-5)
        least = min(least, float(torch.cosine_similarity(*model(both).pooler_output, dim=0)))
    print(f"The least cosine is {least:.6f}. Of {len(paths)} photos, {identical} have the same pixels.")
    assert least >= 0.999
