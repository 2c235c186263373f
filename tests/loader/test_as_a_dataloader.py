"""Seeds, samplers and worker processes behave as a DataLoader's."""

import os
import random
import signal
import subprocess
import sys
import threading
import typing
import zipfile

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline
from preprocessors.loader.batches import SourceMaker
from tests.loader.support import ids, images, pixels, saved, take
from tests.pictures import class_folder, distinct, noise, on_tensor, train

SAMPLERS = {
    "torch": lambda rank: torch.randperm(40)[rank::2].tolist(),
    "numpy": lambda rank: np.random.permutation(40)[rank::2].tolist(),
    "python": lambda rank: random.sample(range(40), 40)[rank::2],
}


class Share(data.Sampler):
    def __init__(self, library, rank):
        self.library, self.rank = library, rank

    def __len__(self):
        return 20

    def __iter__(self):
        return iter(SAMPLERS[self.library](self.rank))


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(7).tolist()


def seed_everything(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"sampler": data.RandomSampler(range(41))},
        {"batch_transform": lambda batch: batch + torch.rand(())},
        {"transform": v2.Compose([train(), lambda image: image + random.random()])},
    ],
)
@pytest.mark.parametrize("seeded_first", [True, False])
def test_torchs_seed_repeats_a_run_beside_a_model_that_draws(dataset, options, seeded_first):
    def run(seed):
        torch.manual_seed(seed) if seeded_first else torch.seed()
        loader = Loader(dataset, **{"transform": train()} | options, batch_size=4, threads=2)
        seeded_first or torch.manual_seed(seed)
        return [(pixels([batch]), torch.rand(999).sum().item()) for _ in range(2) for batch in loader]

    assert run(0) == run(0) != run(1)


def test_loaders_made_one_after_another_draw_apart(dataset):
    torch.manual_seed(0)
    one, other = (Loader(dataset, batch_size=41, shuffle=True) for _ in range(2))
    assert ids(one) != ids(other)


def test_a_random_sampler_gives_the_order_that_it_gives_a_dataloader(dataset):
    def orders(make, rows_of):
        torch.manual_seed(5)
        loader = make(batch_size=41, sampler=data.RandomSampler(range(41)))
        return [rows_of(loader) for _ in range(3)]

    theirs = orders(
        lambda **options: data.DataLoader(range(41), **options), lambda loader: torch.cat([*loader]).tolist()
    )
    assert orders(lambda **options: Loader(dataset, **options), ids) == theirs


@pytest.mark.parametrize("library", SAMPLERS)
@pytest.mark.parametrize("seed", [None, 3])
def test_ranks_that_are_seeded_alike_share_a_permutation_also_after_resuming(dataset, library, seed):
    def loader(rank):
        seed_everything(0)
        return Loader(dataset, batch_size=4, sampler=Share(library, rank), seed=seed, rank=rank, world_size=2)

    rows = []
    for rank in 1, 0:
        first = loader(rank)
        list(first)
        rows += ids(take(first, 2))
    for rank in 0, 1:
        resumed = loader(rank)
        resumed.load_state_dict(saved(first))
        rows += ids(resumed)
    assert sorted(rows) == list(range(40))


def test_a_sampler_resumes_from_its_own_state_under_any_seed_and_from_no_other(dataset):
    def loader(rank):
        torch.seed()
        return Loader(dataset, train(), batch_size=4, sampler=Share("torch", 0), rank=rank, world_size=2)

    batches = iter(first := loader(0))
    take(batches, 2)
    (resumed := loader(0)).load_state_dict(saved(first))
    with pytest.raises(ValueError, match="each rank's own state"):
        loader(1).load_state_dict(saved(first))
    assert pixels(resumed) == pixels(batches)


def test_an_endless_sampler_that_draws_resumes(dataset, monkeypatch):
    monkeypatch.setattr("preprocessors.loader.samplers._LEAST_STRETCH", 0)
    batches = iter(loader := Loader(dataset, train(), batch_size=10, sampler=Endless()))
    take(batches, 12)
    (resumed := Loader(dataset, train(), batch_size=10, sampler=Endless())).load_state_dict(saved(loader))
    assert pixels(take(resumed, 9)) == pixels(take(batches, 9))


@pytest.mark.parametrize("seed", [None, 0])
def test_a_pipeline_draws_apart_in_each_worker_and_epoch_of_a_dataloader(seed):
    pipe, rows = Pipeline(train(), seed=seed), [noise(40, 56)] * 16

    def crops():
        torch.manual_seed(1)
        loader = data.DataLoader(rows, 4, num_workers=2, collate_fn=pipe, multiprocessing_context="fork")
        return torch.cat([batch for _ in range(3) for batch in loader])

    assert distinct(first := crops()) == 48 and torch.equal(first, crops())


def test_ranks_agree_on_a_seed_after_one_died_before_making_its_loader(dataset, monkeypatch):
    store = torch.distributed.HashStore()

    def seed_of(rank):
        """In a new group, whose store is the one that torchrun keeps across restarts."""
        from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the back end)

        torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=store)
        try:
            monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", lambda: store)
            torch.seed()
            return Loader(dataset, batch_size=4, shuffle=True, distributed=True).seed
        finally:
            torch.distributed.destroy_process_group()

    seed_of(0)
    assert seed_of(0) == seed_of(1)


class Touchy(type):
    def __getattribute__(cls, name):
        raise RuntimeError(name)


class Untouchable(metaclass=Touchy):
    __slots__ = ("unset",)


ODD = [typing.Literal, typing.Literal["a"], Untouchable(), Untouchable, np.array([None]), torch.ones(1).to_sparse()]


@pytest.mark.parametrize("processes", [True, False])
def test_watching_never_raises(dataset, processes):
    step = on_tensor(lambda image: image if ODD and typing.Literal else None)
    assert len(ids(Loader(dataset, step, batch_size=8, processes=processes))) == 41


@pytest.mark.parametrize("processes", [True, False])
def test_each_pass_sees_the_program_as_it_is_then(dataset, processes, monkeypatch):
    table, array = dict.fromkeys(range(1000), 0), np.zeros(1 << 18)
    monkeypatch.setenv("AMOUNT", "0")
    loader = Loader(
        dataset, lambda _: table[500] + array[12345] + int(os.environ["AMOUNT"]), batch_size=4, processes=processes
    )
    edits = (lambda: table.update({500: 1}), lambda: array.put(12345, 1), lambda: monkeypatch.setenv("AMOUNT", "1"))
    for amount, edit in enumerate((list, *edits)):
        edit()
        batches = iter(loader)
        assert images(take(batches, len(loader))).unique().tolist() == [amount]


def test_each_worker_opens_its_own_file(dataset, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("member", content := os.urandom(1 << 16))

    class Reader:
        archive = None

        def __call__(self, _):
            self.archive = self.archive or zipfile.ZipFile(tmp_path / "a.zip")
            return self.archive.read("member") == content

    reader = Reader()
    assert images(Loader(dataset, reader, batch_size=1, threads=4)).all() and reader.archive is None


def test_no_worker_keeps_a_subprocesss_pipe_open(dataset):
    child = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE)
    loader = Loader(dataset, lambda image: image, batch_size=8)
    list(loader)
    child.stdin.close()
    assert child.wait(60) == 0


def test_two_threads_with_a_loader_each_may_leave_early(dataset):
    def leave(steps):
        loader = Loader(dataset, lambda image: image, batch_size=2, threads=2)
        done.append([len(take(loader, steps)) for _ in range(4)])

    done = []
    threads = [threading.Thread(target=leave, args=(steps,), daemon=True) for steps in (2, 21)]
    [thread.start() for thread in threads]
    [thread.join(100) for thread in threads]
    assert sorted(done) == [[2] * 4, [21] * 4]


@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_a_batch_transform_runs_in_the_loops_own_modes(dataset, context):
    module = torch.nn.Conv2d(3, 3, 1)
    with context():
        expected = module(torch.zeros(1, 3, 1, 1))
        batches = [batch["image"] for batch in Loader(dataset, train(), batch_transform=module, batch_size=8)]
    assert {(batch.dtype, batch.requires_grad) for batch in batches} == {(expected.dtype, expected.requires_grad)}


@pytest.mark.parametrize("step", [v2.Identity(), on_tensor(torch.clone)])
def test_releasing_a_batch_runs_no_python_that_could_swallow_ctrl_c(dataset, step):
    batches = iter(Loader(dataset, v2.Compose([train(128), step]), batch_size=4))
    held, calls = take(batches, 3), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del held
    sys.setprofile(None)
    assert not calls


def test_ctrl_c_during_a_break_is_not_lost(dataset, monkeypatch):
    from preprocessors.loader.prefetch import Prefetcher

    def interrupted(self, wait=True):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        for _ in Loader(dataset, batch_size=2):
            monkeypatch.setattr(Prefetcher, "stop", interrupted)
            break
        for _ in range(1000):
            threading.Event().wait(0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"decoder": "gpu"}, {"views": True}])
def test_python_code_on_rows_and_on_gpu_batches_repeats_with_the_seed(tmp_path, options):
    class_folder(tmp_path)
    (tmp_path / "class0" / "bad.jpg").write_bytes(b"")
    rows = v2.Compose([v2.ToImage(), v2.RandomCrop(9), lambda image: image + torch.rand(()), v2.RandomCrop(8)])
    transform = {"image": rows} if options.pop("views", False) else rows
    settings = {"batch_transform": lambda batch: batch * torch.rand(()), "on_error": "skip", "params_column": "params"}

    def run(**more):
        torch.manual_seed(0)
        loader = Loader(tmp_path, transform, batch_size=2, threads=3, device="cuda", **settings, **options, **more)
        batches = [(batch, torch.rand(())) for batch in loader]  # a model that draws
        assert loader.skipped == 1 and all(len({*map(len, batch.values())}) == 1 for batch, _ in batches)
        return torch.cat([batch["image"] for batch, _ in batches])

    assert run().shape == (12, 3, 8, 8) and torch.equal(run(), run())


@pytest.mark.parametrize("transform", [train(), None, {"a": train(), "b": v2.CenterCrop(5)}])
@pytest.mark.parametrize("options", [{"shuffle": True}, {"class_weights": "balanced"}, {"rank": 1, "world_size": 2}])
def test_small_batches_that_are_made_as_one_are_the_same(dataset, monkeypatch, transform, options):
    def passes():
        loader = Loader(dataset, transform, batch_size=2, seed=0, params_column="params", **options)
        batches = [*loader, *loader]
        return [batch.pop("params") for batch in batches], batches

    params, joined = passes()
    monkeypatch.setattr("preprocessors.loader.pool._MOST_JOINED", 1)
    alone = passes()
    assert params == alone[0]
    torch.testing.assert_close(
        *([{**batch, "path": 0} for batch in each] for each in (joined, alone[1])), rtol=0, atol=0
    )


def test_a_dataset_that_draws_does_so_apart_in_each_worker_and_pass():
    class Noisy(data.Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __len__(self):
            return 12

        def __getitem__(self, row):
            draws = [random.random(), np.random.rand(), torch.rand(()).item(), self.rng.random()]
            return {"image": noise(8, 8), "draws": np.array(draws)}

    def run():
        loader = Loader(Noisy(), batch_size=2, threads=2, seed=0)
        return torch.cat([batch["draws"] for _ in range(2) for batch in loader])

    assert [len(column.unique()) for column in run().T] == [24] * 4 and torch.equal(run(), run())


def test_a_small_batch_is_a_tensor_of_its_own(dataset):
    weight = torch.ones((), requires_grad=True)
    batches = (batch["image"] for batch in Loader(dataset, train(), batch_size=2))
    sum((weight * batch.mul_(2)).sum() for batch in batches).backward()  # no later edit counts as an earlier batch's
    for batch in Loader(dataset, train(), batch_size=2):
        assert batch["image"].untyped_storage().nbytes() == batch["image"].nbytes  # which is what torch.save writes


@pytest.mark.parametrize("seed", [None, 0])
def test_a_pipeline_inside_a_step_draws_apart_and_repeats(dataset, seed):
    pipe, image = Pipeline(train(), seed=seed), noise(200, 300)

    def run():
        loader = Loader(dataset, lambda _: pipe([image])[0], batch_size=8, seed=0, threads=2)
        return images([*loader, *loader])

    assert distinct(first := run()) == 82 and torch.equal(first, run())


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cached properties no longer have locks")
def test_a_worker_does_not_wait_for_a_cached_property_that_another_loader_was_working_out():
    loader, done = Loader(data.TensorDataset(torch.zeros(4, 3, 8, 8)), batch_size=2, collate_fn=len), []
    thread = threading.Thread(target=lambda: done.extend(loader), daemon=True)
    with SourceMaker._collator_generators.lock:  # which only a worker works out
        thread.start()
        thread.join(60)
    assert done == [2, 2]
