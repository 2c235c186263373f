"""The host waits for the GPU only where docs/gpu.md says so. torch notices a wait only on a real one."""

import PIL.Image
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import Pipeline, devices
from preprocessors.pipeline import execution
from tests.gpu.support import assert_same, needs_cuda, waiting
from tests.pictures import chw, encoded, finish, noise

pytestmark = needs_cuda

FILES = [encoded(noise(12, 14, seed=i), "JPEG") for i in range(6)]
RAGGED = [chw(noise(12 + i, 14, seed=i)) for i in range(6)]
TRANSLUCENT = [PIL.Image.fromarray(noise(12 + i, 14, seed=i)).convert("RGBA") for i in range(6)]
WHITEN = v2.LinearTransformation(torch.eye(48).roll(1, 0), torch.linspace(0, 1, 48))


def on_both(steps, samples, labels=None, **options):
    """From the GPU and from the CPU. The GPU's first call, which compiles and copies weights, may wait."""
    on_gpu, on_cpu = (Pipeline(v2.Compose(steps), device=name, seed=0, **options) for name in ("cuda", "cpu"))
    call = {"samples": samples, "ids": range(len(samples))}
    on_gpu(**call, labels=labels)
    with waiting(allowed=False):
        result = on_gpu(**call, labels=labels)
    return result, on_cpu(**call, labels=None if labels is None else labels.cpu())


@pytest.mark.parametrize(
    ("steps", "samples"),
    [
        ([v2.RandomCrop(4), *finish(), WHITEN], FILES),
        ([v2.RandomCrop(4), *finish(), v2.RandomApply([WHITEN])], FILES),
        ([v2.ToImage(), torch.bitwise_not], FILES),
        ([torch.bitwise_not], RAGGED),
        ([v2.RandomCrop(4)], [FILES[0], RAGGED[0], FILES[1][:-20], FILES[2], FILES[3]]),
    ],
    ids=["linear", "linear on some", "user code", "user code on several sizes", "mixed and bad rows"],
)
def test_no_wait(steps, samples):
    assert_same(*on_both(steps, samples, on_error="skip"))


@pytest.mark.parametrize("mix", [v2.MixUp, v2.CutMix])
@pytest.mark.parametrize("labels_on", ["cpu", "cuda"])
def test_no_wait_for_mixed_labels(mix, labels_on):
    labels, options = torch.arange(7).to(labels_on), {"batch_transform": mix(num_classes=7), "on_error": "skip"}
    for pair in zip(*on_both(finish(), [*FILES[:3], b"", *FILES[3:]], labels, **options), strict=True):
        assert_same(*pair)


def test_no_wait_for_targets():
    boxes = tv_tensors.BoundingBoxes([[1, 2, 9, 8]], format="XYXY", canvas_size=(12, 14))
    sample = {"image": tv_tensors.Image(RAGGED[0]), "boxes": boxes, "mask": tv_tensors.Mask(RAGGED[0][0].long())}
    results, expected = on_both([v2.RandomResizedCrop(8)], [sample | {"labels": torch.tensor([3])}] * 3)
    torch.testing.assert_close(results, expected, check_device=False)
    assert results[0]["boxes"].is_cuda and results[0]["boxes"].canvas_size == (8, 8)


@pytest.mark.parametrize(
    ("step", "samples", "mode"),
    [(v2.JPEG((30, 90)), FILES, "RGB"), (v2.JPEG(50), RAGGED, "RGB"), (v2.Resize(5), TRANSLUCENT, "RGBA")],
    ids=["jpeg", "jpeg on several sizes", "pillow"],
)
def test_a_step_on_the_host_waits_once_for_the_batch(step, samples, mode, monkeypatch):
    calls = []

    def on_host(images):
        calls.append(len(images))
        with waiting(allowed=True):
            return devices.on_host(images)

    monkeypatch.setattr(execution, "on_host", on_host)
    assert_same(*on_both([v2.RandomCrop(9), step, v2.Pad(1)], samples, mode=mode))
    assert calls == [len(samples)] * 3


def test_an_upload_takes_any_strides_and_does_not_follow_later_edits():
    source = torch.arange(4.0).pin_memory()
    torch.cuda._sleep(50_000_000)
    with waiting(allowed=False):
        whole, repeated = (devices.moved(each, torch.device("cuda")) for each in (source, source.expand(3, 4)))
    source.zero_()
    assert whole.tolist() == [0, 1, 2, 3] and repeated.tolist() == [[0, 1, 2, 3]] * 3
