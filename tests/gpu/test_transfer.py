"""What reaches the device, when, and what happens when it cannot."""

import contextlib
import pickle
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from preprocessors.codecs import BatchDecoder
from preprocessors.pipeline import streams
from preprocessors.pipeline.backends import crops, staging
from preprocessors.pipeline.backends import on_gpu as backend
from preprocessors.pipeline.rows.placement import placed
from preprocessors.pipeline.rows.samples import as_pixels
from tests.gpu.support import assert_same, needs_cuda, needs_two_gpus, on_gpu, waiting
from tests.pictures import chw, encoded, finish, noise, on_tensor, train
from tests.transforms.tolerances import allowed


@pytest.mark.parametrize("sample", [encoded(noise(90, 99), "JPEG"), noise(90, 99), chw(noise(90, 99))], ids=type)
def test_only_the_uint8_crop_is_uploaded(sample, monkeypatch):
    sizes, upload = [], staging.Staging.upload
    monkeypatch.setattr(staging.Staging, "upload", lambda self: sizes.append(len(sent := upload(self))) or sent)
    transform = v2.Compose([v2.RandomCrop(8), *finish()])
    assert_same(on_gpu(transform, [sample] * 2, seed=0, threads=1), Pipeline(transform, seed=0)([sample] * 2))
    spill = BatchDecoder.SPILL * 3 if isinstance(sample, bytes) else 0
    assert sizes == [2 * 8 * 8 * 3 + spill]


def test_crops_span_several_pinned_chunks(monkeypatch):
    monkeypatch.setattr(staging, "_CHUNK_BYTES", 200)
    files = [encoded(noise(side, 5, seed=side)) for side in (3, 5, 9, 30, 1)]
    assert_same(on_gpu(None, files, threads=3), Pipeline(None)(files))


@pytest.mark.parametrize("draft", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("piece", "threads"), [(1, 3), (9_000, 1), (20_000, 2), (10**6, 1)])
def test_files_decoded_in_place_leave_their_neighbours_whole(piece, threads, mode, draft, monkeypatch):
    monkeypatch.setattr(crops, "_PIECE_BYTES", piece)
    rng, files = np.random.default_rng(piece), []
    for seed in range(20):
        picture = noise(*rng.integers(5, 70, 2).tolist(), seed=seed)
        jpeg = encoded(picture, "JPEG")
        others = encoded(picture), encoded(picture, "JPEG", progressive=True), jpeg[:-40]
        files.append(others[seed // 3 % 3] if seed % 3 == 2 else jpeg)
    transform = v2.Resize((6, 6)) if draft else None
    options = {"mode": mode, "draft": draft, "on_error": "skip", "threads": threads}
    result = on_gpu(transform, files, **options)
    assert len(result) == 18
    assert_same(result, Pipeline(transform, **options)(files))


def test_bad_rows_are_as_on_the_cpu():
    good = encoded(noise(70, 80), "JPEG")
    files, transform = [good[: len(good) // 2], good, b"", encoded(noise(3, 3)), good], v2.RandomCrop(60)
    assert_same(on_gpu(transform, files, seed=0, on_error="skip"), Pipeline(transform, seed=0, on_error="skip")(files))
    assert len(on_gpu(transform, files[:1], on_error="skip")) == 0
    with pytest.raises(BadRowError, match=r"Sample 0.*cut off"):
        on_gpu(transform, files[:2])


def test_running_out_of_memory_names_the_batch_and_its_largest_image(monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(backend, "upload_table", fail)
    with pytest.raises(torch.OutOfMemoryError, match=r"batch of 3 images.*Row b, at 50×60.*CUDA out of memory"):
        Pipeline(train(), device="cuda")([noise(9, 9), encoded(noise(50, 60)), noise(20, 9)], ids=["a", "b", "c"])


def test_user_code_between_passes_and_a_pickled_pipeline():
    options = {"batch_transform": v2.Compose([torch.neg, v2.Pad(1)]), "seed": 0}
    transform, batch = v2.Compose([v2.RandomCrop(9), torch.bitwise_not, *finish()]), [chw(noise(12, 14))] * 2
    pipe = pickle.loads(pickle.dumps(Pipeline(transform, device="cuda", **options)))
    assert_same(pipe(batch), Pipeline(transform, **options)(batch))


def test_threads_share_one_pipeline():
    pipe, batch = Pipeline(train(), device="cuda", seed=0), [noise(20, 20)]

    def produce(row):
        return streams.on_side_stream(pipe.result_device, lambda: pipe(batch, ids=[row]))

    with ThreadPoolExecutor(3) as pool:
        results = torch.cat([receive() for receive in pool.map(produce, range(3))])
    assert_same(results, Pipeline(train(), seed=0)(batch * 3))


def test_a_module_is_copied_to_the_device_until_it_changes():
    module, device = torch.nn.BatchNorm2d(3), torch.device("meta")
    copy = placed(module, device)
    assert copy.weight.is_meta and module.weight.is_cpu
    assert placed(module, device) is copy and placed(copy, device) is copy
    assert not placed(module.eval(), device).training
    copy = placed(module, device)
    module.running_mean += 1
    assert placed(module, device) is not copy


def test_the_consumer_waits_for_the_producer_and_keeps_the_memory(monkeypatch):
    log = []

    class OnDevice(torch.Tensor):
        is_cuda = True

        def record_stream(self, stream):
            log.append(("kept for", stream))

    @contextlib.contextmanager
    def use(stream):
        log.append(("enter", stream))
        yield
        log.append("leave")

    def make():
        log.append("work")
        return {"image": [torch.zeros(1).as_subclass(OnDevice)], "label": torch.zeros(1), "path": ["a"]}

    side = SimpleNamespace(device="cuda:1", record_event=lambda: log.append("record") or "event")
    current = SimpleNamespace(wait_event=lambda event: log.append(("wait", event)))
    monkeypatch.setattr(streams, "_side_stream", {1: side}.get)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "device", use)
    receive = streams.on_side_stream(torch.device("cuda:1"), make)
    # A stream that is left on a thread with another device would open a context on that one.
    assert log == [("enter", "cuda:1"), ("enter", side), "work", "record", "leave", "leave"]
    monkeypatch.setattr(torch.cuda, "current_stream", {"cuda:1": current}.get)
    assert receive()["path"] == ["a"]
    assert log[6:] == [("wait", "event"), ("kept for", current)]


@needs_cuda
@pytest.mark.parametrize("prefetched", [False, True])
def test_a_slow_model_that_never_synchronises_sees_the_right_batches(prefetched):
    batches = [np.stack([noise(300, 400, seed=i)] * 16) for i in range(12)]
    pipe, results = Pipeline(train(224), device="cuda", seed=0), []

    def produce(batch):
        return streams.on_side_stream(pipe.result_device, lambda: pipe(batch))

    with ThreadPoolExecutor(1) as pool, torch.cuda.stream(torch.cuda.Stream()):
        for batch in batches:
            images = pool.submit(produce, batch).result()() if prefetched else pipe(batch)
            torch.cuda._sleep(50_000_000)
            results.append(images.clone())
            del images
    torch.cuda.synchronize()
    on_cpu = Pipeline(train(224), seed=0)
    assert_same(results, [on_cpu(batch) for batch in batches])


@needs_cuda
def test_a_batch_on_the_device_is_read_in_place_in_order_and_without_synchronising(monkeypatch):
    host, pipe = torch.stack([chw(noise(60, 70, seed=i)) for i in range(4)]), Pipeline(train(), device="cuda", seed=0)
    inverse = ~host.cuda()
    pipe(inverse)
    monkeypatch.delattr(staging.Staging, "upload")
    with waiting(allowed=False):
        torch.cuda._sleep(50_000_000)
        result = pipe(~inverse, ids=range(4))
    assert_same(result, Pipeline(train(), seed=0)(host))


@pytest.mark.parametrize("last", [v2.Pad(1), on_tensor(torch.bitwise_not)])
def test_resident_images_are_read_in_place_and_never_by_the_cpu_kernels(last, monkeypatch):
    host, keys, transform = chw(noise(20, 20))[None], np.zeros(1, np.int64), v2.Compose([v2.CenterCrop(9), last])
    pipe = Pipeline(transform, device="cuda")
    resident = replace(as_pixels(host.to(pipe.result_device)), device=torch.device("cuda"))
    monkeypatch.delattr(staging.Staging, "upload")
    assert_same(pipe.run(resident, keys, str).images, transform(host))
    with pytest.raises(ValueError, match="The images are on cuda"):
        Pipeline(transform).run(resident, keys, str)
    with pytest.raises(ValueError, match="The images are on cuda:7"):
        pipe.run(replace(resident, device=torch.device("cuda:7")), keys, str)


@needs_cuda
def test_a_module_runs_on_the_device():
    module, batch = torch.nn.BatchNorm2d(3).eval(), torch.rand(2, 3, 8, 8)
    assert_same(on_gpu(None, batch, batch_transform=module), module(batch))
    assert module.weight.is_cpu


@needs_cuda
def test_addresses_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of GPU memory")
    image = torch.zeros(1, 3, 40_000, 40_000, dtype=torch.uint8, device="cuda")
    image[..., -4:, -4:] = corner = chw(noise(4, 4)).cuda()
    assert torch.equal(Pipeline(v2.Pad([-39_996, -39_996, 0, 0]), device="cuda")(image)[0], corner)


@needs_two_gpus
def test_the_device_that_was_named():
    image, transform = chw(noise(941, 941)), v2.Resize((10, 10))
    for source in (image, image.to("cuda:0"), image.to("cuda:1")):
        result = Pipeline(transform, device="cuda:1")([source])
        assert result.device == torch.device("cuda:1") and torch.cuda.current_device() == 0
        assert (result[0].cpu().int() - transform(image)).abs().max() <= allowed("bilinear resize")


@needs_two_gpus
@pytest.mark.parametrize("source", ["Loader", "Pipeline"])
def test_no_context_opens_on_gpu_0(source):
    if torch._C._cuda_getDeviceCount() < 2:
        pytest.skip("needs the driver's own record of contexts")
    script = """
import sys, threading, numpy as np, torch
from preprocessors import Loader, Pipeline
images = [np.zeros((9, 9, 3), np.uint8)] * 8
def work():
    if sys.argv[1] == "Loader":
        list(Loader([(image, 0) for image in images], batch_size=2, device="cuda:1"))
    else:
        Pipeline(None, device="cuda:1")(images)
thread = threading.Thread(target=work)
thread.start()
thread.join()
print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
"""
    assert subprocess.check_output([sys.executable, "-c", script, source], text=True).strip() == "[False, True]"


@pytest.mark.parametrize(
    ("lacks", "cause"), [("PATH", "no gcc or clang"), ("CC", "No such file"), ("headers", r"cannot read Python\.h")]
)
def test_a_missing_compiler_is_an_error_at_once(lacks, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_resolve", lambda device: torch.device("cuda", 0))
    for name in "CC", "CPATH", "C_INCLUDE_PATH":
        monkeypatch.delenv(name, raising=False)
    if lacks != "headers":
        monkeypatch.setenv(lacks, str(tmp_path / "absent"))
    elif shutil.which("gcc"):
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    else:
        pytest.skip("needs gcc")
    with pytest.raises(RuntimeError, match=rf"{cause}.*Install gcc and Python's headers"):
        Pipeline(None, device="cuda")
