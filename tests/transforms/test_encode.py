"""`Encode`, against Pillow."""

import io
import pickle

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import BadRowError, Boxes, Encode, Loader, Pipeline, TorchVisionPreprocessor
from tests.pictures import chw, class_folder, encoded, noise
from tests.ray_data import halves

FILES = [encoded(noise(30 + 3 * i, 41, seed=i), "JPEG") for i in range(5)]
SHRINK = [v2.Resize(20), v2.RandomHorizontalFlip()]


def by_pillow(image, format, quality=90):
    return encoded(image.permute(1, 2, 0).squeeze(2).numpy(), format, quality=quality)


def opened(file):
    return np.asarray(PIL.Image.open(io.BytesIO(file)))


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "L"), ("PNG", "RGBA"), ("WEBP", "RGB"), ("WEBP", "RGBA")],
)
def test_the_files_are_pillows_of_the_pixels_before(format, mode):
    pixels = Pipeline(v2.Compose(SHRINK), seed=0, mode=mode)(FILES)
    pipe = Pipeline(v2.Compose([*SHRINK, Encode(format, quality=71)]), seed=0, mode=mode, threads=3)
    assert pipe(FILES) == [by_pillow(image, format, 71) for image in pixels]
    assert "fused: decode the region needed" in pipe.explain() and "as written" not in pipe.explain()


def test_it_works_outside_a_pipeline_and_after_user_code():
    picture, step = PIL.Image.fromarray(noise(9, 12)), pickle.loads(pickle.dumps(Encode("png")))
    assert step(picture) == step(chw(noise(9, 12))) == encoded(noise(9, 12))
    (file,) = Pipeline(v2.Compose([lambda image: image.convert("P"), step]))([picture])
    assert np.array_equal(opened(file), picture.convert("P").convert("RGB"))


def test_a_png_keeps_16_bits_and_a_jpeg_scales_them():
    depths = np.arange(0, 60000, 625, np.uint16).reshape(8, 12)
    assert np.array_equal(opened(*Pipeline(Encode("PNG"), mode="L")([encoded(depths)])), depths)
    assert np.abs(opened(*Pipeline(Encode("JPEG", 100), mode="L")([encoded(depths)])) - depths / 257).max() < 2


@pytest.mark.parametrize("opening", [[], [lambda image: image]], ids=["threads", "processes"])
def test_a_loader_gives_lists_of_files(tmp_path, opening):
    pixels = [image for batch in Loader(class_folder(tmp_path), v2.Resize(8), batch_size=4) for image in batch["image"]]
    loader = Loader(tmp_path, v2.Compose([v2.ToImage(), *opening, v2.Resize(8), Encode("PNG")]), batch_size=4)
    assert [file for batch in loader for file in batch["image"]] == [by_pillow(image, "PNG") for image in pixels]


def test_a_preprocessor_gives_a_binary_column_for_each_view_and_the_targets_follow():
    views = {"small": v2.Compose([v2.Resize((15, 41)), Encode("WEBP")]), "pixels": v2.Resize((15, 41))}
    preprocessor = TorchVisionPreprocessor(["image"], views, targets={"boxes": Boxes("XYXY")})
    table = pa.table({"image": FILES[:1], "boxes": [[[2.0, 4, 6, 8]]]})
    row = preprocessor.transform_batch(table.to_pydict())
    assert row["small"][0] == by_pillow(torch.tensor(row["pixels"][0]), "WEBP")
    assert row["small_boxes"][0].tolist() == [[2, 2, 6, 4]]
    for result in preprocessor.transform_batch(table), halves.receive(preprocessor, halves.send(preprocessor, table)):
        assert result["small"].type == pa.large_binary() and result["small"].to_pylist() == [row["small"][0]]


def test_each_of_five_crops_is_a_file():
    crops = Pipeline(v2.FiveCrop(8))(FILES)
    files = Pipeline(v2.Compose([v2.FiveCrop(8), Encode("PNG")]))(FILES)
    assert files == [[by_pillow(image, "PNG") for image in crop] for crop in crops]


def test_an_image_that_the_format_cannot_hold_is_a_bad_row():
    with pytest.raises(BadRowError, match=r"Sample 1.*4 channels, and JPEG holds"):
        Pipeline(Encode("JPEG"))([noise(9, 9), noise(9, 9, 4)])
    with pytest.raises(BadRowError, match=r"Sample 0.*5×16384, and WEBP holds 16383"):
        Pipeline(Encode("WEBP"))([noise(5, 16384)])


def test_mistakes():
    with pytest.raises(ValueError, match=r"one of .'JPEG', 'PNG', 'WEBP'., not 'GIF'"):
        Encode("GIF")
    with pytest.raises(ValueError, match=r"from 1 to 100, not 0.9"):
        Encode("JPEG", 0.9)
    for early in v2.Compose([Encode("PNG"), v2.Resize(4)]), v2.RandomApply([Encode("PNG")]):
        with pytest.raises(ValueError, match="very last step"):
            Pipeline(early)
    with pytest.raises(TypeError, match="Encode cannot take the image: it needs uint8"):
        Pipeline(v2.Compose([v2.ToDtype(torch.float32), Encode("PNG")]))(FILES)
