"""Several views from one decode."""

import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import Pipeline, codecs
from preprocessors.pipeline import execution
from tests.pictures import decoded, distinct, encoded, evaluation, noise, train
from tests.transforms.parity import devices

FILES = [encoded(noise(40 + i, 50, seed=i), "JPEG") for i in range(4)]
VIEWS = {"a": train(16), "b": train(16), "small": train(8), "plain": evaluation()}


@devices
def test_each_view_has_its_own_transform_and_draws(device, monkeypatch):
    decodes, one, several = [], codecs.decode_region, codecs.BatchDecoder.decode

    def decode_several(decoder, start, *args):
        decodes.extend(range(start, end := several(decoder, start, *args)))
        return end

    monkeypatch.setattr(codecs, "decode_region", lambda *args: decodes.append(1) or one(*args))
    monkeypatch.setattr(codecs.BatchDecoder, "decode", decode_several)
    monkeypatch.setattr(execution, "_CHUNK_PIXELS", 5000)
    views = Pipeline(VIEWS, seed=0, device=device)(FILES)
    assert len(decodes) == 4 and list(views) == list(VIEWS) and views["small"].shape == (4, 3, 8, 8)
    assert distinct([*views["a"].cpu(), *views["b"].cpu()]) == 8
    torch.testing.assert_close(views["plain"].cpu(), Pipeline(evaluation())(FILES))
    torch.testing.assert_close(views["b"].cpu(), Pipeline({"b": train(16)}, seed=0)([*map(decoded, FILES)])["b"])


def test_user_code_in_each_view_receives_what_it_would_alone():
    seen = []

    def spy(image):
        seen.append(type(image))
        return image

    Pipeline({"pil": v1.Compose([spy, v1.ToTensor()]), "tensor": v1.Compose([v1.PILToTensor(), spy])})(FILES[:1])
    assert seen == [PIL.Image.Image, torch.Tensor]


def test_a_row_that_one_view_refuses_leaves_all():
    pipe = Pipeline({"any": v2.CenterCrop(8), "x": v2.RandomCrop(42), "y": v2.RandomCrop(41)}, on_error="skip")
    views = pipe([*FILES, b"junk"])
    assert torch.equal(views["any"], Pipeline(v2.CenterCrop(8))(FILES[2:]))
    assert [len(view) for view in views.values()] == [2, 2, 2] and pipe.skipped == 3


def test_two_halves():
    pipe = Pipeline({**VIEWS, "own": v2.Compose([lambda image: image.rotate(9), evaluation()])}, seed=0)
    keys = pipe.keys(range(4), 0)
    crops, table, *_ = pipe.prepare(FILES, keys, str)
    torch.testing.assert_close(pipe.finish(crops, table, str).images, pipe.run(FILES, keys, str).images, rtol=0, atol=0)


def test_explain_and_mistakes():
    assert "View 'small'" in Pipeline(VIEWS).explain()
    with pytest.raises(ValueError, match="a name for each view"):
        Pipeline({})
    with pytest.raises(ValueError, match="one view"):
        Pipeline(VIEWS, batch_transform=v2.MixUp())
