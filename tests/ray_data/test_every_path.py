"""Cases that other tests show for the Loader or for local packing, in Ray Data."""

import os
import signal

import numpy as np
import pyarrow as pa
import pytest
import ray
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline, TorchVisionPreprocessor, pack, read_image_folder, read_packed, storage
from tensor_extension import to_arrow, to_numpy
from tests.loader.support import packed
from tests.pictures import class_folder, distinct, encoded, noise, train
from tests.ray_data.support import column, copies
from tests.storage.drawn import contents, shards

pytestmark = pytest.mark.usefixtures("ray_cluster")
IMAGE = encoded(noise(6, 6))


def test_junk_takes_no_class_and_a_missing_class_renumbers_nothing(tmp_path):
    root = class_folder(tmp_path / "in", 3)
    (root / "class2").rename(root / "été")
    for folder in (".ipynb_checkpoints", "class1/deep"):
        (root / folder).mkdir()
    for junk in (".ipynb_checkpoints/a.jpg", "class0/._0000.jpg", "class1/Thumbs.db", ".DS_Store"):
        (root / junk).write_bytes(b"junk")
    (root / "class1/deep/link.jpg").symlink_to(root / "class0/0000.jpg")
    for classes, labels in ((None, [0, 1, 1, 2]), (["class0", "absent", "class1", "été"], [0, 2, 2, 3])):
        listed = read_image_folder(root, classes)
        local = packed(root, tmp_path / "local", classes=classes, overwrite=True)
        by_ray = packed(listed, tmp_path / "by ray", overwrite=True)
        assert column(listed, "label") == column(read_packed(local), "label") == labels
        for loader in (
            Loader(root, batch_size=9, classes=classes),
            *(Loader(p, batch_size=9) for p in (local, by_ray)),
        ):
            assert next(iter(loader))["label"].tolist() == labels
            assert loader.classes == (classes or ["class0", "class1", "été"])


def test_copies_in_one_batch_have_their_own_draws_and_kept_batches_never_change():
    dataset = TorchVisionPreprocessor(["image"], train(), seed=0).transform(copies(1, 64))
    assert distinct(column(dataset, by="n")) > 60
    flip = TorchVisionPreprocessor(["image"], v2.RandomHorizontalFlip(), seed=0)
    batch = {"image": np.stack([noise(40, 56)] * 64)}
    kept = [(view := flip.transform_batch(batch)["image"][:, 0], view.copy()) for _ in range(6)]
    assert all(np.array_equal(*pair) for pair in kept) and distinct(view for view, _ in kept) == 6
    assert 20 < sum(np.array_equal(plane, noise(40, 56)[..., 0]) for plane in kept[0][0]) < 44


@pytest.mark.parametrize("blocks, batch_size", [(1, 64), (3, 2)])
def test_blocks_and_batch_size_change_no_pixel(tmp_path, blocks, batch_size):
    files = sorted(class_folder(tmp_path / "in").glob("*/*"))
    source = read_packed(packed(tmp_path / "in", tmp_path / "out"), override_num_blocks=blocks)
    result = TorchVisionPreprocessor(["image"], train(), seed=1, epoch=0, batch_size=batch_size).transform(source)
    assert np.array_equal(column(result), Pipeline(train(), seed=1)(files, ids=range(12)))


def test_a_transforms_own_exception_fails_the_job():
    with pytest.raises(Exception, match="ZeroDivisionError"):
        TorchVisionPreprocessor(["image"], lambda image: 1 / 0).transform(copies(2, 1)).materialize()


@pytest.mark.parametrize("batch_format", ["numpy", "pyarrow", "pandas"])
def test_empty_boxes_and_unlike_blocks_keep_shape_and_type(tmp_path, batch_format):
    boxes = [np.ones((n, 4), np.float32) for n in (0, 0, 1, 2)]
    cubes = [np.full(shape, 7, np.int16) for shape in [(3, 4, 5)] * 2 + [(3, 6, 7)] * 2]
    blocks = [
        pa.table({"image": [IMAGE] * 2, "boxes": to_arrow(boxes[part], ragged=True), "cube": to_arrow(cubes[part])})
        for part in (slice(0, 2), slice(2, 4))
    ]
    source = read_packed(packed(ray.data.from_arrow(blocks), tmp_path))
    dataset = TorchVisionPreprocessor(["image"], v2.CenterCrop(4)).transform(source).materialize()
    for batch_size in (1, 2, 3):
        seen = []
        for batch in dataset.iter_batches(batch_size=batch_size, batch_format=batch_format):
            values = [to_numpy(batch[n]) if batch_format == "pyarrow" else batch[n] for n in ("boxes", "cube")]
            for row, box, cube in zip(np.asarray(batch["row_id"]), *values, strict=True):
                np.testing.assert_array_equal(np.asarray(box), boxes[row], strict=True)
                np.testing.assert_array_equal(np.asarray(cube), cubes[row], strict=True)
                seen.append(row)
        assert sorted(seen) == [0, 1, 2, 3]


def test_a_row_of_150_megabytes(tmp_path):
    blobs = [b"a", np.random.default_rng(0).bytes(150_000_000), b"z"]
    first = packed([{"blob": blob, "image": IMAGE} for blob in blobs], tmp_path / "first")
    second = packed(read_packed(first), tmp_path / "second")
    for path in (first, second):
        (batch,) = Loader(path, batch_size=3)
        assert [a == b for a, b in zip(batch["blob"], blobs, strict=True)] == [True] * 3 and len(batch["image"]) == 3


def test_a_killed_task_changes_no_byte_and_a_failed_job_keeps_the_older_dataset(tmp_path):
    class_folder(tmp_path / "in")
    mark = tmp_path / "killed"

    def die_once(batch):
        if 11 in batch["row_id"].to_pylist() and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    for name in ("broken", "unbroken"):
        source = read_image_folder(tmp_path / "in").map_batches(die_once, batch_format="pyarrow")
        packed(source, tmp_path / name, shard_bytes=3000)
    assert mark.exists() and contents(tmp_path / "broken") == contents(tmp_path / "unbroken")
    with pytest.raises(Exception, match="empty"):
        pack(ray.data.from_arrow(pa.table({"image": [IMAGE, b""]})), tmp_path / "broken", overwrite=True, shard_bytes=1)
    assert column(read_packed(tmp_path / "broken"), "row_id") == list(range(12))

    os.truncate(shard := shards(tmp_path / "unbroken")[0], 100)
    with pytest.raises(storage.DatasetError, match=f"{shard.name} is cut off"):
        read_packed(tmp_path / "unbroken")
