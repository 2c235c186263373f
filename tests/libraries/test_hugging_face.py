import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline
from preprocessors.ops.geometry import Filter
from preprocessors.ops.processors import ResizeWithin
from tests.pictures import chw, class_folder, encoded, noise
from tests.transforms.tolerances import allowed

transformers = pytest.importorskip("transformers")

CROP = {"height": 24, "width": 24}
SETTINGS = {
    "ViT": ("ViT", {"size": {"height": 20, "width": 28}}),
    "DINOv2": ("Bit", {"size": {"shortest_edge": 29}, "crop_size": CROP}),
    "CLIP": ("CLIP", {"size": {"shortest_edge": 24}, "crop_size": CROP}),
    "padded crop": ("CLIP", {"size": {"shortest_edge": 17}, "crop_size": CROP}),
    "SigLIP": ("Siglip", {"size": CROP}),
    "ConvNeXt": ("ConvNext", {"size": {"shortest_edge": 24}}),
    "ConvNeXt at 384": ("ConvNext", {}),
    "DETR": ("Detr", {"size": {"shortest_edge": 24, "longest_edge": 41}}),
    "DETR in a box": ("Detr", {"size": {"max_height": 24, "max_width": 31}, "pad_size": {"height": 32, "width": 32}}),
    "DeiT": ("DeiT", {"size": {"height": 27, "width": 29}, "crop_size": CROP}),
    "bytes": ("ViT", {"size": CROP, "do_rescale": False, "do_normalize": False}),
    "only rescaled": ("ViT", {"size": CROP, "do_normalize": False, "rescale_factor": 1 / 127}),
}
BACKENDS = pytest.mark.parametrize("backend", ["", "Pil"])


def make(name, backend=""):
    model, options = SETTINGS[name]
    return getattr(transformers, f"{model}ImageProcessor{backend}")(**options)


def own(processor, image):
    return processor(images=image, return_tensors="pt")["pixel_values"][0]


def assert_matches(result, processor, image):
    level = processor.rescale_factor if processor.do_rescale else 1
    level /= min(processor.image_std) if processor.do_normalize else 1
    levels = allowed("bicubic resize" if processor.resample == 3 else "bilinear resize")
    torch.testing.assert_close(result, own(processor, image), rtol=0, atol=(levels + 0.01) * level)


@BACKENDS
@pytest.mark.parametrize("name", SETTINGS)
@settings(max_examples=8)
@given(height=st.integers(9, 90), width=st.integers(9, 90))
def test_compiled_processors_give_their_own_pixels(name, backend, height, width):
    processor, array = make(name, backend), noise(height, width)
    pipe, picture = Pipeline(processor), PIL.Image.fromarray(array)
    assert not pipe.plan().calls, pipe.explain()
    for sample in encoded(array), picture, array, chw(array):
        assert_matches(pipe([sample])[0], processor, picture)


def test_detr_rounds_every_size_as_the_library():
    sizes = np.random.default_rng(0).integers(30, 2500, (20_000, 2))
    sizes[:200, 0] = 800
    wanted = [transformers.image_transforms.get_size_with_aspect_ratio(size, 800, 1333) for size in sizes.tolist()]
    assert np.array_equal(ResizeWithin(800, 1333, filter=Filter.BILINEAR, antialias=True).draw(sizes, None), wanted)


@BACKENDS
@pytest.mark.parametrize("mode", ["L", "LA", "RGBA"])
def test_pictures_are_converted_as_the_processor_does(backend, mode):
    processor, picture = make("CLIP", backend), PIL.Image.fromarray(noise(30, 41, 4)).convert(mode)
    assert_matches(Pipeline(processor)([picture])[0], processor, picture)


@BACKENDS
def test_floats_and_16_bit_files_keep_their_range(backend):
    processor, array = make("ViT", backend), noise(30, 41)
    grey = PIL.Image.fromarray(array[..., 0]).convert("RGB")
    assert_matches(Pipeline(processor)([encoded(array[..., 0].astype(np.uint16) * 257)])[0], processor, grey)
    wanted = own(processor, array)
    processor.do_rescale = False
    torch.testing.assert_close(Pipeline(processor)([chw(array) / 255])[0], wanted, rtol=0, atol=1.01 / 255 / 0.5)


@pytest.mark.gpu
def test_the_gpu_and_the_inverse_follow_a_processor():
    processor, picture = make("padded crop", "Pil"), PIL.Image.fromarray(noise(34, 68))
    assert_matches(Pipeline(processor, device="cuda")([picture])[0].cpu(), processor, picture)
    points = tv_tensors.KeyPoints([[30.0, 12]], canvas_size=(34, 68))
    pipe = Pipeline(processor)
    [(_, moved)], params = pipe([(picture, points)], return_params=True)
    assert moved.tolist() == [[10, 10]] and pipe.inverse([moved], params)[0].tolist() == points.tolist()


def test_edits_take_effect_and_steps_before_it_are_fused():
    processor, picture = make("ViT"), PIL.Image.fromarray(noise(30, 41))
    pipe = pickle.loads(pickle.dumps(Pipeline(v2.Compose([v2.CenterCrop(25), processor]))))
    processor = pipe.transform.transforms[1]
    for size in {"height": 9, "width": 12}, {"shortest_edge": 11}:
        processor.size = size
        assert_matches(pipe([encoded(np.asarray(picture))])[0], processor, v2.CenterCrop(25)(picture))
        assert not pipe.plan().calls


def test_a_whole_processor_is_its_image_processor():
    inner, picture = make("CLIP"), PIL.Image.fromarray(noise(30, 41))
    pipe = Pipeline(transformers.CLIPProcessor(inner, transformers.CLIPTokenizer()))
    assert not pipe.plan().calls
    assert_matches(pipe([picture])[0], inner, picture)


def test_other_processors_run_as_written(monkeypatch):
    class Dark(transformers.ViTImageProcessor):
        def resize(self, image, *args, **kwargs):  # No trial image is that wide.
            return super().resize(image // (1 + (image.shape[-1] == 41)), *args, **kwargs)

    class Newer(transformers.CLIPImageProcessor):
        pass

    crop = transformers.CLIPImageProcessor.center_crop
    monkeypatch.setattr(transformers.CLIPImageProcessor, "center_crop", lambda *given: crop(*given).flip(-1))
    picture = PIL.Image.fromarray(noise(30, 41))
    for processor, reason in [
        (Dark(size=CROP), "code of its own"),
        (transformers.DonutImageProcessor(size={"height": 40, "width": 32}), "code of its own"),
        (Newer(size={"shortest_edge": 24}, crop_size=CROP), "other pixels"),
    ]:
        assert reason in Pipeline(processor).explain()
        wanted = torch.stack([own(processor, picture)] * 2)
        assert torch.equal(Pipeline(processor)([encoded(np.asarray(picture))] * 2), wanted)
        assert torch.equal(Pipeline(None, batch_transform=processor)([picture] * 2), wanted)


def test_detr_moves_boxes_and_pads_as_its_own_batch(tmp_path):
    processor = make("DETR")
    boxes = tv_tensors.BoundingBoxes([[2.0, 4, 20, 30]], format="XYXY", canvas_size=(48, 60))
    [(image, moved)] = Pipeline(processor)([(encoded(noise(48, 60)), boxes)])
    assert image.shape == (3, 24, 30) and moved.tolist() == [[1, 2, 10, 15]]
    [batch] = Loader(class_folder(tmp_path), processor, batch_size=12, pad_to="largest")
    wanted = processor([PIL.Image.open(path) for path in sorted(tmp_path.glob("*/*"))], return_tensors="pt")
    torch.testing.assert_close(batch["image"], wanted["pixel_values"], rtol=0, atol=1.01 / 255 / 0.224)
    assert torch.equal(batch["image_size"].prod(1), wanted["pixel_mask"].sum((1, 2)))
