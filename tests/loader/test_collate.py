"""collate_fn and batch_sampler, as they are written for a DataLoader."""

import os
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import Mixup
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, default_collate
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from preprocessors import Loader
from tests.loader.support import ids, pixels, saved, take
from tests.pictures import chw, evaluation, noise, train

Pair = namedtuple("Pair", "image caption")
FLIP = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)])
ITEMS = {
    "tuple": lambda image, i: (image, i),
    "list": lambda image, i: [image, f"caption {i}"],
    "named": lambda image, i: Pair(image, f"caption {i}"),
    "alone": lambda image, i: image,
    "dict": lambda image, i: {"image": image, "ids": list(range(i)), "weight": np.float32(i), "row_id": f"r{i}"},
    "arrays": lambda image, i: {"image": image, "points": np.full(2, i), "label": torch.tensor(i), "meta": {"a": i}},
    "detection": lambda image, i: (image, {"image_id": i, "areas": np.ones(i)}),
}


class Items:
    def __init__(self, item, transform=lambda image: image):
        self.item, self.transform = item, transform

    def __len__(self):
        return 7

    def __getitem__(self, i):
        return self.item(self.transform(Image.fromarray(noise(9, 10 + i, seed=i))), i)


def assert_alike(found, wanted):
    if isinstance(wanted, torch.Tensor):
        return torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_alike(*pair)
    else:
        assert np.array_equal(found, wanted)


@pytest.mark.parametrize("item", ITEMS)
def test_rows_are_what_a_dataloader_gives_it(item):
    theirs = DataLoader(Items(ITEMS[item], FLIP), batch_size=3, collate_fn=list)
    ours = Loader(Items(ITEMS[item]), FLIP, batch_size=3, collate_fn=list)
    assert_alike(list(ours), list(theirs))
    assert_alike(ours.dataset[-2], theirs.dataset[5])


def test_rows_of_files_are_their_columns_or_a_tuple(dataset):
    plain = next(iter(Loader(dataset, train(), batch_size=4, seed=1)))
    assert_alike(next(iter(Loader(dataset, train(), batch_size=4, seed=1, collate_fn=default_collate))), plain)
    rows = next(iter(Loader(dataset, train(), batch_size=4, seed=1, collate_fn=list, as_tuple=True)))
    assert_alike(rows, list(zip(plain["image"], plain["label"].tolist(), strict=True)))


def test_views_come_as_the_transform_gave_them():
    def two(image):
        return [FLIP(image).as_subclass(torch.Tensor), chw(np.asarray(image))]

    ours = Loader(Items(ITEMS["tuple"]), two, batch_size=3, collate_fn=list)
    assert_alike(list(ours), list(DataLoader(Items(ITEMS["tuple"], two), batch_size=3, collate_fn=list)))
    [(views, label), *_] = next(
        iter(Loader(Items(ITEMS["tuple"]), {"a": FLIP, "b": FLIP}, batch_size=2, collate_fn=list))
    )
    assert list(views) == ["a", "b"] and label == 0


def test_detection_rows_have_their_moved_targets():
    def item(image, i):
        boxes = tv_tensors.BoundingBoxes([[1.0, 2, 4, 5]] * (i + 1), format="XYXY", canvas_size=(9, 10 + i))
        return image, {"boxes": boxes, "labels": torch.arange(i + 1)}

    images, targets = next(
        iter(Loader(Items(item), FLIP, batch_size=3, collate_fn=lambda rows: tuple(zip(*rows, strict=True))))
    )
    wanted = [FLIP(*Items(item)[i]) for i in range(3)]
    assert_alike(list(zip(images, targets, strict=True)), wanted)
    assert [target["boxes"].canvas_size for target in targets] == [(9, 10), (9, 11), (9, 12)]


def test_timms_mixup_runs_ahead_in_workers_with_draws_of_its_own(folder):
    mixup = Mixup(mixup_alpha=1, label_smoothing=0, num_classes=3)

    def collate(rows):
        return *mixup(*default_collate(rows)), os.getpid(), random.random()

    def run():
        options = {"batch_size": 8, "shuffle": True, "drop_last": True, "seed": 0, "threads": 2}
        return Loader(ImageFolder(folder), train(), collate_fn=collate, **options)

    loader = run()
    batches = [*loader, *loader]
    _, labels, pids, draws = zip(*batches, strict=True)
    assert os.getpid() not in pids and len(set(draws)) == 10 and 0 < torch.cat(labels).frac().max() < 1
    assert_alike([batch[:2] for batch in run()], [batch[:2] for batch in batches[:5]])
    mixup.mixup_enabled = False
    assert all(labels.frac().max() == 0 for _, labels, *_ in loader)


def test_any_object_comes_back_and_so_does_an_error(dataset):
    from transformers import BatchEncoding

    loader = Loader(dataset, batch_size=4, collate_fn=lambda rows: BatchEncoding({"n": torch.tensor(len(rows))}))
    assert [batch.n.item() for batch in loader] == [4] * 10 + [1] and loader.stats()["rows"] == 41
    with pytest.raises(KeyError, match="caption"):
        list(Loader(dataset, batch_size=4, collate_fn=lambda rows: rows[0]["caption"]))


def test_a_batch_that_lost_every_row_says_so():
    rows = [{"image": noise(8, 8)}, {"image": b"junk"}]
    with pytest.raises(IndexError) as raised:
        list(Loader(rows, batch_size=1, on_error="skip", collate_fn=default_collate))
    assert "Every row of this batch was skipped" in raised.value.__notes__[0]


class Growing:
    """Fills one list again and again, as some samplers do."""

    def __len__(self):
        return 8

    def __iter__(self):
        order, batch = torch.randperm(41).tolist(), []
        for size in range(1, 9):
            batch[:] = (order.pop() for _ in range(size))
            yield batch


@pytest.mark.parametrize(
    "make",
    [Growing, lambda: BatchSampler(RandomSampler(range(41)), 6, False), lambda: [np.array([3, 3]), torch.tensor([40])]],
)
def test_a_batch_sampler_decides_the_batches(dataset, make):
    torch.manual_seed(0)
    theirs = DataLoader(range(41), batch_sampler=make(), collate_fn=lambda rows: list(map(int, rows)))
    wanted = [*theirs, *theirs]
    torch.manual_seed(0)
    loader = Loader(dataset, train(), batch_sampler=make())
    assert [ids([batch]) for batch in (*loader, *loader)] == wanted
    assert len(loader) == len(theirs) and loader.batch_size is None


def test_a_batch_sampler_resumes_and_hears_the_epoch(dataset):
    def make():
        batches = BatchSampler(DistributedSampler(range(41), 2, 1), 4, False)
        return Loader(dataset, train(), batch_sampler=batches, seed=3)

    loader = make()
    first, batches = ids(loader), iter(loader)
    head, state = take(batches, 2), saved(loader)
    rest, resumed = pixels(batches), make()
    resumed.load_state_dict(state)
    assert pixels(resumed) == rest and len(rest) == 13 and ids(head) != first[:8]
    assert resumed.batch_sampler.drop_last is False


def test_an_endless_batch_sampler_goes_on(dataset, monkeypatch):
    class Endless:
        def __iter__(self):
            return ([i % 41] * (1 + i % 3) for i in range(10**9))

    monkeypatch.setattr("preprocessors.loader.samplers._BATCHES_IN_A_STRETCH", 4)
    found = take(Loader(dataset, batch_sampler=Endless()), 10)
    assert [ids([batch]) for batch in found] == take(Endless(), 10)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_sampler": [[0]], "batch_size": 1}, "Leave out batch_size"),
        ({"batch_sampler": [[0]], "shuffle": True}, "Leave out shuffle"),
        ({"batch_sampler": [0, 1]}, "lists of one or more"),
        ({"batch_sampler": [[0], []]}, "lists of one or more"),
        ({"batch_sampler": [[0, 41]]}, "has 41 rows"),
        ({}, "batch_size"),
    ],
)
def test_mistakes_with_a_batch_sampler_are_named(dataset, options, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        list(Loader(dataset, **options))


def test_the_dataset_has_the_rows_and_the_users_own_attributes(folder, dataset):
    own = ImageFolder(folder)
    loader = Loader(own, train(), batch_size=4, indices=[40, 0, 20])
    assert len(loader.dataset) == 3 and [label for _, label in loader.dataset] == [2, 0, 1]
    assert loader.dataset.class_to_idx is own.class_to_idx and not hasattr(loader.dataset, "nothing")
    assert not torch.equal(loader.dataset[0][0], loader.dataset[0][0])
    loader.dataset.note = 1
    assert own.note == 1
    packed = Loader(dataset, evaluation(), batch_size=4)
    assert len(packed.dataset) == 41 and packed.dataset.classes == packed.classes
    assert torch.equal(packed.dataset[2]["image"], next(iter(packed))["image"][2])


def test_a_dataloader_of_its_parts_gives_its_batches(dataset):
    one, other = (Loader(dataset, train(), batch_size=4, shuffle=True, seed=0) for _ in range(2))
    rebuilt = DataLoader(other.dataset, batch_sampler=other.batch_sampler, collate_fn=other.collate_fn)
    assert pixels([*rebuilt, *rebuilt]) == pixels([*one, *one]) and len(rebuilt) == 11
    assert list(other.batch_sampler) == [ids([batch]) for batch in one] and other.stats()["batches"] == 22


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    "item",
    [
        lambda image, i: (image, {"input_ids": torch.tensor([i, 2]), "length": i}),
        lambda image, i: (image, {"input_ids": torch.tensor([i, 2])}, i),
        lambda image, i: namedtuple("Weighted", "image label weight")(image, i, i / 2),
    ],
)
def test_as_tuple_leaves_out_no_part_of_an_item(item, is_stream):
    transform = v2.Compose([v2.ToImage(), v2.CenterCrop(8)])
    wanted = [list(batch) for batch in DataLoader(Items(item, transform), batch_size=4)]
    for options in {}, {"collate_fn": default_collate}:
        source = map(Items(item).__getitem__, range(7)) if is_stream else Items(item)
        torch.testing.assert_close([*iter(Loader(source, transform, batch_size=4, as_tuple=True, **options))], wanted)


def test_a_path_lends_the_dataset_no_attributes(dataset):
    rows = Loader(Path(dataset), batch_size=4).dataset
    assert not hasattr(rows, "root")
    with pytest.raises(AttributeError, match=r"loader\.transform"):
        rows.transform = FLIP
