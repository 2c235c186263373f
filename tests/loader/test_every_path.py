"""What other tests show of one Loader holds for loose files, a packed dataset and device="cuda" alike."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Loader
from tests.loader.support import cut_in_half, ids, images, packed, pixels, saved, take
from tests.loader.test_workers import resources
from tests.pictures import class_folder, decoded, distinct, encoded, noise
from tests.storage.drawn import flip_byte_of

CROP = v2.Compose([v2.RandomCrop(4), v2.RandomHorizontalFlip()])  # Triton's interpreter takes too long to resize


@pytest.fixture(params=["loose", "packed", "cuda"])
def route(request):
    return request.param


@pytest.fixture
def load(route, folder, dataset):
    def loader(transform=CROP, source=folder if route == "loose" else dataset, **options):
        return Loader(source, transform, device="cuda" if route == "cuda" else "cpu", **options)

    return loader


def test_breaking_out_leaves_nothing_behind(load, route):
    def memory():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    gc.collect()
    before, used, loader = resources(), [], load(batch_size=1, shuffle=True, threads=1)
    for _ in range(12 if route == "cuda" else 200):
        take(loader, 1)
        used.append(memory())
    assert resources() <= before and used[-1] - used[len(used) // 4] < 10e6


def test_kept_batches_and_views_never_change(load):
    loader = load(batch_size=2, indices=range(8), threads=1)
    kept = [(batch["image"][1:], batch["image"][1:].clone()) for _ in range(2) for batch in loader]
    assert len(kept) == 8 and all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("row", [0, 3])
def test_a_transforms_own_exception_reaches_the_caller(load, row):
    batches = iter(load(lambda image: 1 / 0 if image.height == 24 + row else image, batch_size=1, threads=1))
    assert ids(take(batches, row)) == list(range(row))
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.mark.parametrize("rows, batch_size, sizes", [(8, 4, [4, 4]), (5, 2, [2, 2, 1]), (3, 8, [3]), (0, 4, [])])
def test_length_and_the_last_batch(load, files, rows, batch_size, sizes):
    crop = v2.CenterCrop(4)
    batches = list(loader := load(crop, batch_size=batch_size, indices=range(rows)))
    assert len(loader) == len(sizes) and [len(batch["image"]) for batch in batches] == sizes
    assert pixels(batches) == [(i, crop(decoded(files[i].read_bytes())).numpy().tobytes()) for i in range(rows)]


def test_a_packed_dataset_without_rows(tmp_path):
    loader = Loader(packed([], tmp_path), CROP, batch_size=4, shuffle=True)
    assert len(loader) == 0 and list(loader) == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_two_ranks_and_a_bad_row(load, route, tmp_path, shuffle):
    source = class_folder(tmp_path / "in", 41)
    bad = sorted(source.glob("*/*"))[17]
    if route == "loose":
        cut_in_half(bad)
    else:
        flip_byte_of(source := packed(source, tmp_path / "one shard"), bad.read_bytes())
    options = {"source": source, "batch_size": 4, "shuffle": shuffle, "world_size": 2, "on_error": "skip"}
    first, second = (list(load(None, rank=rank, **options)) for rank in range(2))
    assert (len(first), len(second)) == (6, 6 if shuffle else 5)
    assert sorted(ids(first + second)) == [row for row in range(41) if row != 17]


def test_restoring_twice_in_the_second_epoch(load):
    first, second, third = (load(batch_size=1, shuffle=True, indices=range(9), threads=1) for _ in range(3))
    list(first)
    take(batches := iter(first), 5)
    second.load_state_dict(saved(first))
    resumed = pixels(take(second, 2))
    third.load_state_dict(saved(second))
    assert resumed + pixels(third) == pixels(batches) and len(resumed) == 2


def test_copies_of_one_row_have_their_own_draws(load, route, files):
    count = 12 if route == "cuda" else 64
    crops = images(load(batch_size=count, indices=[5] * count, seed=0)).cpu()
    windows = decoded(files[5].read_bytes()).unfold(1, 4, 1).unfold(2, 4, 1).permute(1, 2, 0, 3, 4).flatten(0, 1)
    unflipped = sum(bool((windows == crop).flatten(1).all(1).any()) for crop in crops)
    assert distinct(crops) > 0.85 * count and abs(unflipped - count / 2) < 1.5 * count**0.5


def test_user_code_draws_differently_in_every_worker_and_epoch(load):
    def draw(_):
        return np.array([np.random.rand(), torch.rand((), dtype=torch.float64).item()])

    loader = load(draw, batch_size=2, threads=4, seed=0)
    assert len(torch.cat([images(loader), images(loader)]).unique()) == 2 * 41 * 2


def test_threads_batch_size_and_ranks_change_no_pixel(load, route, dataset):
    options = {"shuffle": True, "seed": 1, "indices": range(4 if route == "cuda" else 41)}
    expected = dict(pixels(Loader(dataset, CROP, batch_size=16, threads=1, **options)))
    assert dict(pixels(load(batch_size=64, threads=8, **options))) == expected
    assert dict(p for r in range(3) for p in pixels(load(batch_size=4, rank=r, world_size=3, **options))) == expected


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_ragged_empty_and_scalar_arrays_keep_shape_and_type(tmp_path, device, batch_size):
    rows = [
        {
            "image": encoded(noise(5, 5)),
            "cube": np.full(shape, i, np.int16),
            "boxes": np.ones((i // 2, 4), np.float32),
            "scalar": np.array(i, np.float16),
        }
        for i, shape in enumerate([(3, 4, 5)] * 2 + [(3, 6, 7)] * 2)
    ]
    batches = list(Loader(packed(rows, tmp_path, shard_bytes=500), batch_size=batch_size, device=device))
    for name in ("cube", "boxes", "scalar"):
        for value, row in zip([value for batch in batches for value in batch[name]], rows, strict=True):
            np.testing.assert_array_equal(value.cpu().numpy(), row[name], strict=True)


def test_ctrl_c_at_the_terminal_ends_the_program_and_its_workers(dataset):
    script = f"""
import itertools, signal, torch, preprocessors
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs begin by ignoring it.
loaders = [preprocessors.Loader({str(dataset)!r}, step, batch_size=2, threads=2) for step in (None, lambda x: x)]
for epoch in itertools.count():
    list(zip(*loaders))
    if epoch == 1:
        print("running", flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "running\n"
            os.killpg(job.pid, signal.SIGINT)
            errors = job.communicate(timeout=100)[1]  # The pipes close only once every worker has ended too.
        finally:
            job.kill()
    assert job.returncode == -signal.SIGINT and errors.count("KeyboardInterrupt") == 1
