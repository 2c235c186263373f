"""Without a GPU these run under Triton's interpreter, on CPU tensors."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline
from preprocessors.loader import resident
from tests.gpu.support import needs_cuda, needs_two_gpus
from tests.loader.support import ids, images, packed
from tests.pictures import noise, on_tensor, train

pytestmark = pytest.mark.gpu

OPTIONS = {"batch_size": 2, "indices": [40, 7, 0, 22, 13], "shuffle": True, "seed": 0}


@pytest.mark.parametrize(
    "storage, last, options",
    [
        ("dataset", v2.Identity(), {}),
        ("dataset", on_tensor(torch.neg), {}),
        ("dataset", on_tensor(torch.neg), {"batch_transform": torch.neg}),
        ("raw", v2.Identity(), {"resident": True}),
    ],
)
def test_batches_are_on_the_device_and_match_the_cpus(storage, last, options, request, monkeypatch):
    monkeypatch.setattr(resident, "_CHUNK_BYTES", 20_000)
    path, transform = request.getfixturevalue(storage), v2.Compose([train(8), last])
    batches = list(Loader(path, transform, device="cuda", **OPTIONS, **options))
    expected = list(Loader(path, transform, batch_transform=options.get("batch_transform"), **OPTIONS))
    assert {b[name].device for b in batches for name in ("image", "label")} == {
        Pipeline(None, device="cuda").result_device
    }
    assert ids(batches) == ids(expected)
    torch.testing.assert_close(images(batches).cpu(), images(expected))


def test_resident_pixels_are_a_copy(tmp_path):
    path = packed([(noise(6, 6, seed=i), i) for i in range(2)], tmp_path, raw=True)
    loader = Loader(path, batch_size=2, device="cuda", resident=True)
    assert (images(loader)[0].cpu().permute(1, 2, 0).numpy() == noise(6, 6)).all()
    source = loader._maker.source
    copied, mapped = (each.read(np.arange(2)).images["image"].views[:, 0] for each in (source, source._source))
    assert set(copied).isdisjoint(mapped)


def test_only_raw_datasets_can_be_resident(dataset):
    with pytest.raises(ValueError, match="raw=True"):
        Loader(dataset, batch_size=2, device="cuda", resident=True)


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"resident": True}])
def test_a_slow_model_needs_no_synchronising(raw, options):
    def sums(pause):
        results = []
        for batch in Loader(raw, train(64), batch_size=4, seed=0, device="cuda", **options):
            pause()
            results.append(batch["image"].sum())
        return torch.stack(results)

    assert torch.equal(sums(lambda: torch.cuda._sleep(50_000_000)), sums(torch.cuda.synchronize))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((noise(9, 9, seed=i), i) for i in range(5))


def devices_of(batches):
    return {str(batch[name].device) for batch in batches for name in ("image", "label")}


@needs_two_gpus
@pytest.mark.parametrize("route", ["threads", "processes", "resident", "stream"])
def test_the_device_is_the_current_one_where_the_first_pass_begins(raw, route):
    source = Stream() if route == "stream" else raw
    transform = v2.Compose([train(8), on_tensor(torch.neg)]) if route == "processes" else train(8)
    loader = Loader(source, transform, batch_size=2, device="cuda", resident=route == "resident")
    with torch.cuda.device(1):
        first = iter(loader)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(devices_of, first).result() == {"cuda:1"}
    assert devices_of(loader) == {"cuda:1"} and torch.cuda.current_device() == 0
    if route != "processes":  # A copy, as a spawned rank gets it, chooses anew.
        assert devices_of(pickle.loads(pickle.dumps(loader))) == {"cuda:0"}


def test_resident_pixels_are_copied_once_when_the_first_pass_begins(raw, monkeypatch):
    sizes, allocate = [], resident._allocate
    monkeypatch.setattr(resident, "_allocate", lambda size, device: sizes.append(size) or allocate(size, device))
    loader = Loader(raw, v2.CenterCrop(2), device="cuda", resident=True, **OPTIONS)
    assert loader.dataset[0]["image"].shape == (3, 2, 2) and not sizes
    assert len(list(loader)) == len(list(loader)) == 3 and len(sizes) == 1
