"""Generators, IterableDatasets and other iterables, straight into a Loader."""

import io
import itertools
import os
import random
import sqlite3
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader
from tests.loader.support import ids, pixels, saved, take
from tests.pictures import chw, encoded, noise, on_tensor, train

FILES = [encoded(noise(20, 24, seed=i), "JPEG") for i in range(70)]
ROWS = [{"image": file, "label": i} for i, file in enumerate(FILES)]


def labels(batches):
    return [label for batch in batches for label in batch["label"].tolist()]


class Shuffling(IterableDataset):
    """As people write them for a DataLoader."""

    def __len__(self):
        return len(FILES)

    def __iter__(self):
        worker = get_worker_info()
        order = list(range(len(FILES)))[worker.id :: worker.num_workers] if worker else list(range(len(FILES)))
        random.shuffle(order)
        return ({"image": Image.open(io.BytesIO(FILES[i])), "label": i, "pid": os.getpid()} for i in order)


@pytest.mark.parametrize("transform", [train(), v2.Compose([train(), lambda image: image])])
def test_a_generator_gives_what_a_list_does_once(transform):
    loader = Loader((row for row in ROWS), transform, batch_size=8, seed=0)
    assert pixels(loader) == pixels(Loader(ROWS, transform, batch_size=8, seed=0))
    with pytest.raises(ValueError, match="only once"):
        list(loader)
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_one_that_only_wraps_a_generator_loses_no_row():
    class Wrapper:
        rows = iter(ROWS)

        def __iter__(self):
            return self.rows

    assert labels(Loader(Wrapper(), batch_size=8)) == list(range(70))


def test_buffers_files_and_connections_may_be_reused(tmp_path):
    def rows():
        buffer, count = torch.zeros(3, 4, 4, dtype=torch.uint8), np.zeros(2)
        for (i,) in sqlite3.connect(":memory:").execute(" UNION ".join(f"SELECT {i}" for i in range(70))):
            count[:] = i
            yield buffer.fill_(i), count

    [(images, counts)] = Loader(rows(), on_tensor(lambda image: image + 1), batch_size=70, as_tuple=True)
    assert images[:, 0, 0, 0].tolist() == list(range(1, 71)) and counts[:, 0].tolist() == list(range(70))

    def opened():
        for file in FILES:
            (tmp_path / "one.jpg").write_bytes(file)
            with Image.open(tmp_path / "one.jpg") as image:
                yield image

    assert pixels(Loader(opened(), batch_size=9)) == pixels(Loader(ROWS, batch_size=9))


def test_an_iterable_dataset_is_read_in_a_process_and_resumes():
    loader = Loader(Shuffling(), train(), batch_size=8, seed=1)
    first, batches = list(loader), iter(loader)
    assert sorted(labels(first)) == list(range(70)) and (len(loader), len(loader.dataset)) == (9, 70)
    assert os.getpid() not in first[0]["pid"]
    head, state = take(batches, 3), saved(loader)
    assert labels(head) != labels(first[:3])
    resumed = Loader(Shuffling(), train(), batch_size=5)
    resumed.load_state_dict(state)
    assert pixels(resumed) == pixels(batches)


def test_leaving_a_pass_ends_its_reader():
    class Endless(IterableDataset):
        def __iter__(self):
            return ({**row, "pid": os.getpid()} for row in itertools.cycle(ROWS))

    pid = take(Loader(Endless(), batch_size=50), 4)[0]["pid"][0].item()
    assert not os.path.exists(f"/proc/{pid}") and not any("tvprep-read" in t.name for t in threading.enumerate())


def test_a_shuffled_epoch_resumes_and_other_rows_are_noticed():
    def make(rows):
        return Loader(iter(rows), batch_size=8, shuffle=True, shuffle_buffer=40)

    head = labels(take(loader := make(ROWS), 3))
    resumed, changed, short = make(ROWS), make(ROWS[::-1]), make([ROWS[i] for i in range(max(head))])
    for each in resumed, changed, short:
        each.load_state_dict(saved(loader))
    assert sorted(head + labels(resumed)) == list(range(70)) and head != sorted(head)
    for each in changed, short:
        with pytest.raises(ValueError, match="other rows than when the state was saved"):
            list(each)


def test_a_shuffle_that_would_mix_poorly_is_refused(monkeypatch):
    from preprocessors.loader.streams import iterables

    assert sorted(labels(Loader(iter(ROWS), batch_size=8, shuffle=True))) == list(range(70))
    monkeypatch.setattr(iterables, "WHOLE", iterables.WHOLE._replace(rows=20))
    with pytest.raises(ValueError, match="shuffle_buffer="):
        next(iter(Loader(iter(ROWS), batch_size=8, shuffle=True)))


def test_bad_rows_errors_and_ranks():
    rows = [*ROWS[:40], {"image": b"junk", "label": 40}]
    with pytest.raises(BadRowError, match="Row 40"):
        list(Loader(iter(rows), batch_size=8))
    assert ids(Loader(iter(rows), batch_size=8, on_error="skip")) == list(range(40))
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*before row 50"):
        list(Loader((row for i, row in enumerate(ROWS) if 1 / (50 - i)), batch_size=8, on_error="skip"))
    with pytest.raises(ValueError, match="cannot share out a stream"):
        Loader(iter(ROWS), batch_size=8, rank=0, world_size=2)


def test_targets_and_collate_fn_work_on_tuples():
    def rows():
        for i in range(5):
            boxes = tv_tensors.BoundingBoxes([[1.0, 2, 4, 5]], format="XYXY", canvas_size=(9, 10 + i))
            yield chw(noise(9, 10 + i)), {"boxes": boxes, "name": str(i)}

    flip = v2.RandomHorizontalFlip(1)
    [found] = Loader(rows(), flip, batch_size=5, collate_fn=list)
    for (image, target), (flipped, wanted) in zip(found, itertools.starmap(flip, rows()), strict=True):
        assert torch.equal(image, flipped) and torch.equal(target["boxes"], wanted["boxes"])
        assert target["name"] == wanted["name"]


def test_hugging_faces_streaming_hears_the_epoch():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(map(str, range(70)))))
    rows = datasets.Dataset.from_list(ROWS, features=features).to_iterable_dataset(5).shuffle(seed=0, buffer_size=9)
    loader = Loader(rows, batch_size=8)
    epochs = [labels(loader) for _ in range(2)]
    assert epochs[0] != epochs[1] == [row["label"] for row in rows] and loader.classes[3] == "3"


def test_a_dataloader_can_share_the_reading_among_its_workers():
    rows = DataLoader(Shuffling(), batch_size=None, num_workers=2, collate_fn=lambda row: row)
    assert sorted(labels(Loader(rows, train(), batch_size=8))) == list(range(70))


def test_collate_fn_may_return_a_dict():
    assert labels(Loader(iter(ROWS), train(), batch_size=8, collate_fn=default_collate)) == list(range(70))


def test_a_dataloader_of_an_iterable_without_a_length():
    class Rows(IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    loader = Loader(DataLoader(Rows(), batch_size=None, collate_fn=lambda row: row), batch_size=8)
    assert labels(loader) == list(range(70))


@pytest.mark.parametrize("kind", [list, iter])
def test_an_item_of_none_is_a_bad_row(kind):
    items = [None, (FILES[1], 1), None, (FILES[3], 3)]
    with pytest.raises(BadRowError, match=r"Row 0: The dataset gave None.*on_error='skip'"):
        labels(Loader(kind(items), batch_size=4))
    (batch,) = Loader(kind(items), batch_size=4, on_error="skip", collate_fn=default_collate)
    assert batch[1].tolist() == [1, 3]


def test_views_that_a_dataset_makes_itself_are_refused_with_the_remedy():
    with pytest.raises(TypeError, match="give their transform to the Loader"):
        labels(Loader([([torch.zeros(3, 8, 8)] * 2, 0)], batch_size=4))
