"""Rows and shards too large for 32-bit offsets. Needs about 14 GB of memory and 5 GB of disk."""

import shutil

import numpy as np
import pytest
import xxhash

from preprocessors import pack, storage
from preprocessors.sources import open_source
from tests.storage.drawn import encoded, picture


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("size", [150_000_000, 2**31 + 4096, 2**32 + 4096])
def test_a_huge_row_between_small_ones(folder, size):
    huge = np.random.default_rng(0).integers(0, 1 << 63, size // 8).view(np.uint8)
    images = [encoded(picture(i)) for i in range(3)]
    arrays = [np.uint8([1, 2]), huge, np.uint8([3])]
    # The image and label come after the array, so they lie beyond it in the file.
    pack([{"array": arrays[i], "image": images[i], "label": i} for i in range(3)], folder, progress=False)
    expected = [xxhash.xxh3_64_hexdigest(array) for array in arrays]
    del huge, arrays

    assert max(shard.stat().st_size for shard in folder.glob("*.arrow")) > size
    rows = open_source(folder).read(np.arange(3))
    assert [xxhash.xxh3_64_hexdigest(array.numpy()) for array in rows.columns["array"]] == expected
    assert [bytes(file) for file in rows.images["image"].files] == images
    assert rows.columns["label"].tolist() == [0, 1, 2]
    assert storage.verify(folder, progress=False) == []
