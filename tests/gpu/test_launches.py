"""How much the host does for a batch, and that sharing a launch changes no pixel."""

import PIL.Image
import pytest
import torch
import triton
from torchvision.transforms import v2

from preprocessors import Pipeline, codecs
from preprocessors.ops.policies import POLICY_OPERATIONS, Augment
from preprocessors.pipeline.backends import on_gpu as backend
from tests.gpu.support import assert_same, on_gpu
from tests.pictures import chw, encoded, finish, noise, train

CROP = [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip()]
SIMCLR = [
    v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
    v2.RandomGrayscale(0.2),
    v2.RandomApply([v2.GaussianBlur(5)]),
]


@pytest.fixture
def log(monkeypatch):
    """Uploads of tables, and the kernels that would have run."""
    log, upload = [], backend.upload_table

    def stub(kernel, grid):
        return lambda *_, **__: log.append(kernel.fn.__name__)

    monkeypatch.setattr(
        backend, "upload_table", lambda *args, **kwargs: log.append("upload") or upload(*args, **kwargs)
    )
    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", stub)
    return log


@pytest.mark.parametrize("as_pil", [False, True])
@pytest.mark.parametrize(
    ("steps", "launches"),
    [
        ([], 2),
        ([v2.RandAugment(interpolation=v2.InterpolationMode.BILINEAR)], 12),
        ([v2.TrivialAugmentWide()], 8),
        (SIMCLR, 9),
    ],
    ids=["train", "randaugment", "trivial", "simclr"],
)
def test_one_upload_and_a_few_launches(log, steps, launches, as_pil):
    image = PIL.Image.fromarray(noise(12, 12)) if as_pil else chw(noise(12, 12))
    Pipeline(v2.Compose([*CROP, *steps, v2.ToImage(), *finish()]), device="cuda", seed=0)([image] * 256)
    assert log[0] == "upload" and log.count("upload") == 1
    assert len(log[1:]) == launches, log


@pytest.mark.parametrize("convert", [chw, PIL.Image.fromarray, lambda pixels: chw(pixels) / 255])
def test_rows_that_share_a_launch_get_the_pixels_of_their_own(convert):
    """Among them are branches of several steps, and warps that differ in what a launch has in common."""
    magnitudes = {"Rotate": 20, "Posterize": 3}
    branches = [Augment(name, magnitudes.get(name, 0.3)) for name in POLICY_OPERATIONS]
    branches += [Augment("Rotate", 9, interpolation="bilinear"), Augment("ShearX", 0.2, fill=1)]
    branches += [v2.RandomPerspective(p=1), v2.ColorJitter(0.5, 0.5, 0.5, 0.1), v2.RandomChannelPermutation()]
    branches += [v2.Compose([v2.RandomEqualize(1), v2.RandomCrop(5), v2.RandomAutocontrast(1)]), v2.Grayscale(3)]
    pipe = Pipeline(v2.RandomChoice(branches), device="cuda", seed=0)
    _, draws = Pipeline(pipe.transform, seed=0)([convert(noise(6, 6))] * 200, range(200), return_params=True)
    ids = list({params["steps"][0]["params"]["branches"][0]: id for id, params in enumerate(draws)}.values())
    images = [convert(noise(6 + id % 3, 9 - id % 4, seed=id)) for id in ids]
    assert len(ids) == len(branches)
    for together, image, id in zip(pipe(images, ids), images, ids, strict=True):
        assert torch.equal(together, pipe([image], [id])[0]), id


@pytest.mark.parametrize("threads", [1, 2])
def test_plain_jpegs_are_decoded_several_at_a_time(log, threads, monkeypatch):
    calls, decode = [], codecs.BatchDecoder.decode
    monkeypatch.setattr(codecs.BatchDecoder, "decode", lambda *args: calls.append(1) or decode(*args))
    monkeypatch.delattr(codecs, "decode_region")
    Pipeline(train(), device="cuda", seed=0, threads=threads)([encoded(noise(64, 70), "JPEG")] * 64)
    assert 1 <= len(calls) <= 8


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_other_files_and_bad_ones_among_plain_jpegs(mode):
    plain = [encoded(noise(64 + seed, 70, seed=seed), "JPEG") for seed in range(4)]
    files = [*plain[:2], encoded(noise(20, 30)), plain[2], plain[2][:-300], plain[3]]
    transform, options = v2.RandomResizedCrop(9, (0.8, 1)), {"seed": 0, "on_error": "skip", "mode": mode, "threads": 1}
    result = on_gpu(transform, files, **options)
    assert len(result) == 5
    assert_same(result, Pipeline(transform, **options)(files))
