"""Without a GPU these run under Triton's interpreter, on CPU tensors."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline
from preprocessors.loader import resident
from tests.gpu.support import needs_cuda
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
    source = loader._maker.source
    copied, mapped = (each.read(np.arange(2)).images["image"].views[:, 0] for each in (source, source._source))
    assert set(copied).isdisjoint(mapped)
    assert (images(loader)[0].cpu().permute(1, 2, 0).numpy() == noise(6, 6)).all()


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
