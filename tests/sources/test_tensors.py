"""A TensorDataset is read a batch at a time, and gives what its rows give one by one."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, mix


class OneByOne(TensorDataset):
    pass


def tensors(*shape, dtype=torch.uint8):
    images = torch.randint(200, (50, *shape), generator=torch.Generator().manual_seed(0)).to(dtype)
    return images, torch.arange(50), torch.arange(100.0).view(50, 2)


WRAPPERS = [
    lambda rows: rows,
    lambda rows: Subset(Subset(rows, torch.arange(49, 5, -1)), [3, -1, 0, 3, *range(10, 30)]),
    lambda rows: mix([rows, Subset(rows, np.arange(9))], [1, 1]),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 8, 9), torch.uint8), ((8, 9), torch.float32), ((6, 8, 3), torch.int16)]
)
def test_it_equals_its_rows(wrap, shape, dtype):
    options = {"batch_size": 4, "shuffle": True, "seed": 1}
    fast, slow = (
        Loader(wrap(kind(*tensors(*shape, dtype=dtype))), v2.RandomCrop(3), **options)
        for kind in (TensorDataset, OneByOne)
    )
    torch.testing.assert_close(list(fast), list(slow), rtol=0, atol=0)


def test_edits_between_passes_are_seen_and_batches_are_copies():
    dataset = TensorDataset(*tensors(3, 8, 8)[:2])
    loader = Loader(dataset, batch_size=4, as_tuple=True)
    for _ in range(3):
        expected = list(DataLoader(dataset, 4))
        torch.testing.assert_close(batches := list(loader), expected, rtol=0, atol=0)
        batches[0][0].zero_()
        assert torch.equal(dataset.tensors[0][:4], expected[0][0])
        dataset.tensors[0].add_(1)
        dataset.tensors = dataset.tensors[0], dataset.tensors[1] + 1


def test_a_collate_fn_gets_its_rows():
    dataset = TensorDataset(*tensors(3, 8, 8))
    ours = Loader(dataset, batch_size=4, collate_fn=lambda rows: (default_collate(rows), rows[0][1]))
    torch.testing.assert_close(list(ours), [(batch, batch[1][0]) for batch in DataLoader(dataset, 4)], rtol=0, atol=0)


def test_an_index_past_the_end_names_its_row():
    with pytest.raises(BadRowError, match=r"Row 2.*IndexError"):
        list(Loader(Subset(TensorDataset(*tensors(3, 8, 8)), [0, 1, 50]), batch_size=4))
