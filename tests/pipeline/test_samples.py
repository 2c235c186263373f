"""What a Pipeline takes, what it refuses, and who owns the result."""

import contextlib
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline, codecs
from preprocessors.errors import BadImage
from preprocessors.pipeline import execution
from tests.pictures import chw, decoded, encoded, evaluation, noise, on_tensor, train

ARRAY = noise(20, 30)


def test_every_kind_of_sample_in_one_batch(tmp_path):
    (tmp_path / "a.JPEG").write_bytes(encoded(ARRAY))  # PNG bytes
    samples = [
        encoded(ARRAY),
        bytearray(encoded(ARRAY, "WEBP", lossless=True)),
        tmp_path / "a.JPEG",
        str(tmp_path / "a.JPEG"),
        PIL.Image.open(tmp_path / "a.JPEG"),
        ARRAY,
        ARRAY.transpose(2, 0, 1),
        ARRAY[::-1].copy()[::-1],
        np.asfortranarray(ARRAY),
        ARRAY.repeat(2, axis=1)[:, ::2],
        chw(ARRAY),
    ]
    expected = evaluation()(chw(ARRAY))
    torch.testing.assert_close(Pipeline(evaluation())(samples), expected.expand(len(samples), -1, -1, -1))


def test_sizes_that_differ_give_a_list_and_none_gives_an_empty_one():
    arrays = [noise(5, 7), noise(6, 9), noise(5, 7, seed=1)]
    for memory_format in (torch.contiguous_format, torch.channels_last):
        results = Pipeline(v2.ToImage(), memory_format=memory_format)(arrays)
        assert isinstance(results, list) and all(map(torch.equal, results, map(chw, arrays)))
    assert Pipeline(train())([]) == []


def test_an_unclear_layout_needs_a_conversion_step_or_the_option():
    array, pad = noise(3, 9, 4), v2.Pad(1)
    with pytest.raises(ValueError, match=r"\(3, 9, 4\).*layout="):
        Pipeline(pad)([array])
    assert Pipeline(v2.Compose([v2.ToImage(), pad]))([array]).shape == (1, 4, 5, 11)
    assert Pipeline(pad, layout="HWC")([array]).shape == (1, 4, 5, 11)
    assert Pipeline(pad, layout="CHW")([array]).shape == (1, 3, 11, 6)


def test_grey_keeps_its_channel_except_among_colour():
    grey = ARRAY[..., 0]
    assert Pipeline(v2.ToImage())([grey, PIL.Image.fromarray(grey)]).shape == (2, 1, 20, 30)
    assert torch.equal(Pipeline(v2.ToImage())([ARRAY, grey])[1], chw(grey).expand(3, -1, -1))
    assert Pipeline(v2.ToImage())([encoded(grey)]).shape == (1, 3, 20, 30)
    assert torch.equal(Pipeline(v2.ToImage(), mode="L")([encoded(grey)])[0], chw(grey))
    torch.testing.assert_close(Pipeline(evaluation(), mode="L")([encoded(grey)])[0], evaluation()(chw(grey)))


def test_cmyk_and_grey_jpegs_among_colour_ones():
    files = [encoded(ARRAY, "JPEG", mode) for mode in ("RGB", "CMYK", "L")]
    result = Pipeline(v2.ToImage())(files)
    assert torch.equal(result, torch.stack([decoded(data) for data in files]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_crops_are_taken_from_the_upright_picture(orientation, tmp_path):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    path = tmp_path / "turned.jpg"
    PIL.Image.fromarray(noise(70, 100)).save(path, exif=exif)
    upright = np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(path)))
    assert torch.equal(Pipeline(train(), seed=1)([path] * 4), Pipeline(train(), seed=1)([upright] * 4))
    assert Pipeline(v2.ToImage(), exif=False)([path]).shape == (1, 3, 70, 100)


@pytest.mark.parametrize("with_user_code", [False, True])
def test_bad_rows_are_named_or_skipped(tmp_path, caplog, with_user_code):
    good = [encoded(noise(60, 60, seed=i), "JPEG") for i in range(3)]
    bad = {"half.jpg": good[0][: len(good[0]) // 2], "empty.jpg": b"", "page.jpg": b"<html>404</html>"}
    transform = v2.Compose([train(), *[torch.clone] * with_user_code])
    for name, data in bad.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(BadRowError, match=rf"Sample 1 \(.*{name}\).*on_error='skip'"):
            Pipeline(transform)([good[0], tmp_path / name])
    samples = [good[0], *[tmp_path / name for name in bad], good[1], None, tmp_path / "gone.jpg", good[2]]
    pipe = Pipeline(transform, seed=0, on_error="skip")
    assert torch.equal(pipe(samples), Pipeline(transform, seed=0)(good, ids=[0, 4, 7]))
    assert pipe.skipped == 5 and "half.jpg" in caplog.text
    assert pipe(samples[1:4]) == []


def test_damaged_files_decode_in_a_batch_as_they_do_alone():
    rng, files, alone = np.random.default_rng(0), [], []
    for i in range(600):
        data = bytearray(encoded(noise(70, 90 + i % 9, seed=i % 5), "JPEG", subsampling=i % 3))
        for at in rng.integers(0, 700 if i % 2 else len(data), i % 4):
            data[at] = rng.integers(256)
        files.append(bytes(data))
        with contextlib.suppress(BadImage):
            alone.append(chw(codecs.decode(files[-1], codecs.Decoding(max_pixels=10**6))))
    together = Pipeline(None, on_error="skip", max_pixels=10**6)(files)
    assert 200 < len(alone) == len(together) < 600 and all(map(torch.equal, together, alone))


def test_an_image_too_small_for_its_crop_is_a_bad_row():
    with pytest.raises(BadRowError, match=r"Row b: .*5×7.*8×8.*pad_if_needed"):
        Pipeline(v2.RandomCrop(8))([ARRAY, noise(5, 7)], ids=["a", "b"])
    assert Pipeline(v2.RandomCrop(8), on_error="skip")([noise(5, 7), ARRAY]).shape == (1, 3, 8, 8)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Pipeline([v2.ToImage()]), TypeError, "Compose"),
        (lambda: Pipeline(None, layout="NHWC"), ValueError, "layout must be one of"),
        (lambda: Pipeline(None, on_error="ignore"), ValueError, "on_error must be one of"),
        (lambda: Pipeline(None, threads=0), ValueError, "threads must be a positive"),
        (lambda: Pipeline(v2.Normalize([0], [0])), ValueError, "divide by zero"),
        (lambda: Pipeline(v2.Resize(8, max_size=8)), ValueError, "max_size"),
        (lambda: Pipeline(v1.Normalize([0], [1]))([ARRAY]), TypeError, "Normalize.*ToDtype"),
        (lambda: Pipeline(train())([noise(9, 9, 4)]), BadRowError, "Normalize.*4 channels"),
        (lambda: Pipeline(train())(chw(ARRAY)), TypeError, "takes a batch"),
        (lambda: Pipeline(train())(ARRAY), TypeError, "takes a batch"),
        (lambda: Pipeline(train())([ARRAY], ids=[1, 2]), ValueError, "2 ids for 1 samples"),
        (lambda: Pipeline(train())([3.5]), TypeError, "Sample 0 is of type float"),
    ],
)
def test_mistakes_say_what_to_do(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_memory_is_reused_only_after_its_last_view_is_gone():
    pipe, samples = Pipeline(train(64), seed=0), [ARRAY] * 8
    view = pipe(samples).numpy()[3, 1]
    address, before = view.ctypes.data, view.copy()
    for _ in range(5):
        pipe(samples)
    assert np.array_equal(view, before)
    del view
    assert pipe(samples).numpy()[3, 1].ctypes.data == address


def test_one_pipeline_serves_many_threads():
    pipe, files = Pipeline(train(64), seed=0, threads=3), [encoded(noise(50, 60, seed=i), "JPEG") for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: pipe(files, ids=range(8)), range(20)))
    assert all(torch.equal(result, results[0]) for result in results)


def test_workers_that_start_together_compile_once_and_load_nothing_heavy(tmp_path):
    script = """
import sys, torch
from preprocessors import Pipeline
assert Pipeline(None)(torch.ones(1, 1, 2, 2, dtype=torch.uint8)).sum() == 4
assert not {"ray", "preprocessors.gpu"} & set(sys.modules) and not torch.cuda.is_initialized()
"""
    (tmp_path / "file").touch()  # so that no cache folder can be made under the home
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "file"), "TMPDIR": str(tmp_path), "TVPREP_CACHE_DIR": ""}

    def start():
        return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)

    with ThreadPoolExecutor(2) as pool:
        first = [run.result().stderr.count("compiling") for run in [pool.submit(start) for _ in range(2)]]
    assert max(first) == 1
    assert "compiling" not in start().stderr


@pytest.mark.parametrize(
    "transform",
    [
        v2.FiveCrop(8),
        v2.Compose([v2.JPEG(50), v2.CenterCrop(8)]),
        v2.Compose([v2.RandomApply([v2.Grayscale()]), v2.CenterCrop(8)]),
        on_tensor(lambda image: image[:, :8, :8]),
    ],
    ids=["five crops", "library call", "branches that differ", "view"],
)
def test_small_results_never_need_all_sources_at_once(transform, monkeypatch):
    monkeypatch.setattr(execution, "_CHUNK_PIXELS", 300 * 300)
    pipe, files = Pipeline(transform, seed=0, threads=1), [encoded(noise(300, 300), "JPEG")] * 40
    pipe(files, ids=range(40))
    tracemalloc.start()
    try:
        assert len(pipe(files, ids=range(40), labels=range(40))[1]) == 40
        assert tracemalloc.get_traced_memory()[1] < 10 * 300 * 300 * 3
    finally:
        tracemalloc.stop()


def test_a_mask_is_not_taken_for_an_image():
    with pytest.raises(TypeError, match="A Mask would be changed like an image"):
        Pipeline(v2.Resize(8))([tv_tensors.Mask(chw(ARRAY))])


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_rgb_converts_any_pil_image(mode):
    image, transform = PIL.Image.fromarray(ARRAY).convert(mode), v2.Compose([v2.RGB(), v2.PILToTensor()])
    assert torch.equal(Pipeline(transform)([image])[0], transform(image))


def test_an_empty_batch_is_mixed():
    images, labels = Pipeline(None, batch_transform=v2.CutMix(num_classes=3))([], labels=iter([]))
    assert len(images) == 0 and labels.shape == (0, 3)
