"""`pack` and the Loader take the same sources, and make the same of them."""

import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, Mask, storage
from tests.sources.examples import BY_NUMBER, coco, detections
from tests.sources.test_datasets import Made
from tests.storage.drawn import assert_mixed, contents, mixed_rows, pack, picture, read_all

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in pycocotools
TRANSFORM = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.Resize((12, 16))])


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, list):
        assert isinstance(ours, list)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize("name", BY_NUMBER)
def test_a_loader_gives_what_it_would_once_packed(name, tmp_path):
    source, options = BY_NUMBER[name](tmp_path), {"batch_size": 8, "shuffle": True, "seed": 1}
    direct, packed = Loader(source, TRANSFORM, **options), Loader(pack(source, tmp_path / "out"), TRANSFORM, **options)
    assert (direct.classes, direct.targets) == (packed.classes, packed.targets)
    (ours,), (theirs,) = pickle.loads(pickle.dumps(direct)), packed
    assert ours.keys() == theirs.keys()
    for column in ours.keys() - {"thumb"}:  # the beton's second image, which is not asked for
        assert_same(ours[column], theirs[column])


def test_a_loader_completes_what_is_asked_of_a_coco_file(tmp_path):
    loader = Loader(coco(tmp_path), TRANSFORM, batch_size=8, targets=["mask"])
    assert next(iter(loader))["mask"].shape == (3, 12, 16)


def test_a_pack_can_be_packed_again(tmp_path):
    rows = mixed_rows()
    first = pack(rows, tmp_path / "first", classes=["a", "b", "c"])
    assert contents(pack(first, tmp_path / "same")) == contents(first)
    assert_mixed(read_all(pack(first, tmp_path / "small", max_side=4, targets={})).columns, rows)
    assert read_all(pack(first, tmp_path / "other", classes=["c", "b", "a"])).columns["label"][:3].tolist() == [2, 1, 0]


@pytest.mark.parametrize("processes", [True, False])
def test_a_dataset_is_asked_afresh_in_each_epoch(processes):
    dataset = Made(6, lambda i: {"image": picture(i), "stage": dataset.stage, "pid": os.getpid()})
    dataset.stage = 0
    loader = Loader(dataset, batch_size=2, threads=2, processes=processes)
    for dataset.stage in range(3):
        batches = list(loader)
        assert {stage for batch in batches for stage in batch["stage"].tolist()} == {dataset.stage}
        assert all((pid != os.getpid()) == processes for batch in batches for pid in batch["pid"].tolist())


def test_no_row_is_lost_when_a_dataset_grows():
    rows = [(picture(i), i) for i in range(3)]
    loader = Loader(rows, batch_size=1, processes=False)
    rows.append((picture(3), 3))
    with pytest.raises(storage.DatasetError, match=r"had 3 rows.* now has 4.* new Loader"):
        list(loader)


def test_an_image_folder_may_be_given_its_transform_later(tmp_path):
    dataset = BY_NUMBER["ImageFolder"](tmp_path)
    loader = Loader(dataset, batch_size=1, processes=False)
    dataset.transform = v2.CenterCrop(5)
    assert {batch["image"].shape for batch in loader} == {(1, 3, 5, 5)}


def test_a_dataset_that_raises_has_a_bad_row():
    dataset = Made(4, lambda i: (picture(i), 6 // (i // 2)))
    with pytest.raises(BadRowError, match="Row 0: The dataset raised ZeroDivisionError"):
        list(Loader(dataset, batch_size=2))
    batches = list(Loader(dataset, TRANSFORM, batch_size=2, on_error="skip"))
    assert [batch["label"].tolist() for batch in batches] == [[], [6, 6]]


def test_a_datasets_labels_can_be_weighted():
    (batch,) = Loader([(picture(i), i % 2) for i in range(6)], batch_size=6, class_weights=[0, 1])
    assert batch["label"].tolist() == [1] * 6


def test_boxes_that_the_first_row_lacks_are_not_left_behind():
    rows = [{"image": picture(0), "boxes": None}, {"image": picture(1), "boxes": detections()[1][1]["boxes"]}]
    with pytest.raises(TypeError, match=r"Row 1 .* declare it in targets="):
        list(Loader(rows, TRANSFORM, batch_size=2))


class Counting(IterableDataset):
    """It reuses its buffer."""

    def __init__(self, count, fails_at=None):
        self.count, self.fails_at = count, fails_at

    def __iter__(self):
        pixels = np.zeros((24, 32, 3), np.uint8)
        for i in range(self.count):
            if i == self.fails_at:
                raise ConnectionError
            pixels[:] = picture(i)
            yield pixels, i


@pytest.mark.parametrize("once", [False, True])
def test_a_stream_packs_as_a_list_of_its_rows_does(tmp_path, once):
    def stream(*arguments):
        return iter(Counting(*arguments)) if once else Counting(*arguments)

    with pytest.raises(RuntimeError, match=r"ConnectionError.* before row 70"):
        pack(stream(80, 70), tmp_path / "stream", on_error="skip", shard_bytes=9000, threads=1)
    whole = pack([(picture(i), i) for i in range(80)], tmp_path / "list", shard_bytes=9000)
    assert contents(pack(stream(80), tmp_path / "stream", on_error="skip", shard_bytes=9000)) == contents(whole)
    assert storage.describe(pack(stream(3), tmp_path / "short"))["rows"] == 3


def test_a_stream_that_only_seems_to_start_again_loses_no_rows(tmp_path):
    class Wrapper(IterableDataset):
        def __init__(self):
            self.rows = iter(Counting(80))

        def __iter__(self):
            return (row for row in self.rows)

    with pytest.raises(RuntimeError):
        pack(Counting(80, 70), tmp_path, shard_bytes=9000, threads=1)
    with pytest.raises(ValueError, match=r"other rows.* Remove it"):
        pack(Wrapper(), tmp_path, shard_bytes=9000, on_error="skip")
    assert storage.describe(pack(Counting(80), tmp_path, shard_bytes=9000, on_error="skip"))["rows"] == 80


def test_a_loader_takes_a_stream_and_refuses_what_is_no_source():
    assert [batch["label"].item() for batch in Loader(Counting(3), batch_size=1)] == [0, 1, 2]
    with pytest.raises(TypeError, match="A int is no source"):
        Loader(3, batch_size=1)


class OpensLate:
    """As datasets of HDF5, LMDB or zip files do, so that each worker has a file of its own."""

    opened_in = None

    def __len__(self):
        return 4

    def __getitem__(self, i):
        self.opened_in = self.opened_in or os.getpid()
        return {"image": Image.fromarray(picture(i)[..., 0]), "label": i % 2, "is_own": self.opened_in == os.getpid()}


def test_only_workers_ask_a_dataset_for_rows():
    dataset = OpensLate()
    (batch,) = Loader(dataset, batch_size=4, class_weights="balanced")
    assert dataset.opened_in is None and batch["is_own"].all() and batch["image"].shape[1] == 1


def test_boxes_that_the_caller_does_not_declare_are_not_left_behind():
    rows = [{"image": image, "boxes": own["boxes"], "mask": picture(0)[..., 0]} for image, own in detections()]
    with pytest.raises(TypeError, match="'boxes' is a BoundingBoxes that would not follow"):
        list(Loader(rows, TRANSFORM, batch_size=2, targets={"mask": Mask()}))
    assert len(list(Loader(rows, TRANSFORM, batch_size=2, targets={"mask": Mask(), "boxes": None}))) == 3


def test_a_new_format_follows_classes(tmp_path):
    path = BY_NUMBER["a new format"](tmp_path)
    path.write_text(path.read_text().replace(": 0}", ': "ant"}').replace(": 1}", ': "bee"}'))
    loader = Loader(path, TRANSFORM, batch_size=5, classes=["bee", "ant"])
    assert loader.classes == ["bee", "ant"] and next(iter(loader))["label"].tolist() == [1, 0, 1, 0, 1]
