"""User code, failures and cleaning up, with worker processes and with threads."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Loader
from tests.loader.support import ids, images, take
from tests.pictures import on_tensor, train

both_ways = pytest.mark.parametrize("processes", [True, False])


def pid(_):
    return torch.tensor(os.getpid())


def resources():
    children = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a joined thread stays listed for a moment
            children += map(int, (task / "children").read_text().split())
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("tvprep-loader")]
    return {*children, *threads, *os.listdir("/proc/self/fd")}


def test_python_steps_run_in_new_processes_in_every_pass_and_never_in_the_parent(dataset):
    before, loader = resources(), Loader(dataset, pid, batch_size=2, threads=3)
    first, second = ({*images(loader).tolist()} for _ in range(2))
    assert len(second) == 3 and not first & second and os.getpid() not in first and resources() <= before
    assert set(images(Loader(dataset, pid, batch_size=2, processes=False)).tolist()) == {os.getpid()}


def test_every_generator_differs_between_workers_epochs_and_ranks(dataset):
    own, own_python, own_torch = np.random.default_rng(0), random.Random(0), torch.Generator()

    def draw(_):
        tensors = [torch.rand((), dtype=torch.float64, generator=g).item() for g in (None, own_torch)]
        return np.array([random.random(), np.random.rand(), own.random(), own_python.random(), *tensors])

    before = torch.get_rng_state()
    loaders = [Loader(dataset, draw, batch_size=2, threads=4, seed=0, rank=r, world_size=2) for r in range(2)]
    draws = torch.cat([images(loader) for loader in loaders * 2])
    assert [len(column.unique()) for column in draws.T] == [82] * 6
    assert torch.equal(torch.get_rng_state(), before)


@both_ways
def test_a_lambda_and_an_unpicklable_closure_run_once_a_row_in_place(dataset, tmp_path, processes):
    lock, log = threading.Lock(), tmp_path / "log"

    def note(image):
        with lock, log.open("a") as file:
            file.write(f"{tuple(image.shape)}\n")
        return image

    transform = v2.Compose([v2.CenterCrop(9), on_tensor(lambda image: image[:, :7]), v2.Pad(1), note, v2.CenterCrop(4)])
    assert images(Loader(dataset, transform, batch_size=4, processes=processes)).shape == (41, 3, 4, 4)
    assert log.read_text() == "(3, 9, 11)\n" * 41


@both_ways
@pytest.mark.parametrize("height", [24, 27])
def test_the_original_exception_comes_with_its_batch(dataset, processes, height):
    class Refusal(KeyError):
        def __init__(self, height, *, why):
            super().__init__(f"{height}: {why}")
            self.height = height

    def refuse(image):
        if image.height == height:
            raise Refusal(height, why="too tall")
        return image

    before, batches = resources(), iter(Loader(dataset, refuse, batch_size=1, processes=processes))
    assert ids(take(batches, height - 24)) == list(range(height - 24))
    with pytest.raises(Refusal, match=f"(?s)too tall.*Row {height - 24} .*refuse") as caught:
        next(batches)
    assert caught.value.height == height and resources() <= before


def test_a_worker_that_dies_is_reported(dataset):
    parent = os.getpid()
    with pytest.raises(RuntimeError, match=r"worker process .* died"):
        list(Loader(dataset, lambda image: image if os.getpid() == parent else os._exit(1), batch_size=4))


def test_ctrl_c_ends_a_pass_whose_workers_hang(dataset):
    before = resources()
    batches = iter(Loader(dataset, lambda image: image if image.height < 28 else signal.pause(), batch_size=4))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        next(batches)
    assert not [child for child in resources() - before if isinstance(child, int)]


@pytest.mark.parametrize("last, times", [(v2.Identity(), 200), (torch.neg, 10)])
def test_breaking_out_leaves_nothing_behind(dataset, last, times):
    def memory():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before, used = resources(), []
    loader = Loader(dataset, v2.Compose([train(128), last]), batch_size=8, shuffle=True, threads=2)
    for _ in range(times):
        for _ in loader:
            break
        used.append(memory())
    assert resources() <= before and used[-1] - used[times // 4] < 30e6  # a batch is 1.5 MB


@pytest.mark.parametrize("step", [None, on_tensor(torch.clone)])
def test_a_dropped_loader_leaves_nothing_behind(dataset, step):
    before, loader = resources(), iter(Loader(dataset, step, batch_size=8))
    take(loader, 2)
    assert resources() - before
    del loader
    assert resources() <= before


@pytest.mark.parametrize("step", [None, on_tensor(torch.clone)])
def test_a_used_loader_works_in_a_daemonic_child_and_then_in_its_parent(dataset, step):
    loader, context = Loader(dataset, step, batch_size=8, shuffle=True), multiprocessing.get_context("fork")
    list(loader)
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(ids(loader)), daemon=True)
    child.start()
    assert ours.poll(60) and ours.recv() == ids(loader)
    child.join()


def test_results_of_any_size_and_type_cross_from_workers(dataset):
    def grow(image):
        return torch.full((4 ** (image.height - 19),), 0.5, dtype=torch.bfloat16), "text"

    results = [batch["image"] for batch in Loader(dataset, grow, batch_size=1, indices=range(5))]
    assert [(tensor.double().sum().item(), text) for tensor, text in results] == [
        (4**n / 2, ["text"]) for n in range(5, 10)
    ]


def test_many_tiny_bitmaps_go_to_workers_and_give_the_same_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("preprocessors.loader.batches._WORTH_FORKING", 12)
    for number in range(12):
        PIL.Image.effect_noise((8, 8), 50).save(tmp_path / f"{number}.bmp")
    before, images = resources(), []
    for processes in False, True:
        loader = Loader(tmp_path, v2.RandomCrop(5), batch_size=4, seed=0, threads=2, processes=processes)
        batches = iter(loader)
        images.append([next(batches)["image"]])
        assert any(isinstance(child, int) for child in resources() - before) == processes
        images[-1] += [batch["image"] for batch in batches]
        assert not any(isinstance(child, int) for child in resources() - before)  # they would hold pipes open
    assert torch.equal(*map(torch.cat, images))
