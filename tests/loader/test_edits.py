import functools
import types

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline
from tests.loader.support import ids, images, take
from tests.pictures import on_tensor

OFFSET = 0


class Add:
    scale = 1

    def __init__(self):
        self.amount, self.calls, self.seen = 0, 0, []
        self.settings = types.SimpleNamespace(more={"list": [0]})
        self.array, self.tensor = np.zeros(1), torch.zeros(1)

    def __call__(self, image):
        self.calls += 1
        self.seen.append(len(image))
        extra = self.settings.more["list"][0] + int(self.array[0]) + int(self.tensor) + OFFSET
        return image * self.scale + self.amount + extra


def check_edit(dataset, files, transform, edit, place="transform", **options):
    """After `edit`, the rest of the pass must be what a new Pipeline makes of the same rows."""
    steps = {"transform": v2.CenterCrop(8)} | {place: transform}
    loader = Loader(dataset, **steps, batch_size=4, shuffle=True, seed=0, threads=2, **options)
    order = ids(Loader(dataset, batch_size=41, shuffle=True, seed=0))

    def expected():
        pipe = Pipeline(loader.transform, batch_transform=loader.batch_transform, seed=0)
        return pipe([files[i] for i in order[12:]], ids=order[12:])

    unedited, batches = expected(), iter(loader)
    take(batches, 3)
    edit(loader)
    rest = list(batches)
    assert ids(rest) == order[12:]
    assert torch.equal(images(rest), expected()) and not torch.equal(images(rest), unedited)


@pytest.mark.parametrize(
    "edit",
    [
        lambda loader: setattr(loader, "transform", v2.CenterCrop(5)),
        lambda loader: setattr(loader, "batch_transform", v2.RandomVerticalFlip(1)),
        lambda loader: loader.transform.transforms.insert(1, v2.Pad(1)),
        lambda loader: loader.transform.transforms.append(on_tensor(torch.bitwise_not)),
        lambda loader: setattr(loader.transform.transforms[0], "size", (6, 6)),
        lambda loader: setattr(loader.transform.transforms[1], "p", 0),
        lambda loader: setattr(loader.transform.transforms[1], "is_active", False),
    ],
)
@pytest.mark.parametrize("more", [[], [on_tensor(torch.clone)]])
def test_edits_to_native_steps(dataset, files, edit, more):
    check_edit(dataset, files, v2.Compose([v2.RandomCrop(8), v2.RandomHorizontalFlip(), *more]), edit)


@pytest.mark.parametrize(
    "edit",
    [
        lambda step, patch: setattr(step, "amount", 1),
        lambda step, patch: step.settings.more["list"].__setitem__(0, 1),
        lambda step, patch: step.array.fill(1),
        lambda step, patch: step.tensor.add_(1),
        lambda step, patch: patch.setattr(Add, "scale", 2),
        lambda step, patch: patch.setitem(globals(), "OFFSET", 1),
    ],
)
@pytest.mark.parametrize("where", ["processes", "threads", "batch"])
def test_edits_to_python_steps(dataset, files, edit, where, monkeypatch):
    step = Add()
    transform, place = (
        (step, "batch_transform")
        if where == "batch"
        else (v2.Compose([v2.CenterCrop(8), on_tensor(step)]), "transform")
    )
    check_edit(dataset, files, transform, lambda _: edit(step, monkeypatch), place, processes=where == "processes")


@pytest.mark.parametrize("wrap", [lambda f: f, v2.Lambda, functools.partial, lambda f: v2.RandomApply([f], p=1)])
def test_edits_to_a_closure(dataset, files, wrap):
    amount = 0

    def edit(_):
        nonlocal amount
        amount = 3

    check_edit(dataset, files, v2.Compose([v2.CenterCrop(8), on_tensor(wrap(lambda image: image + amount))]), edit)


def test_an_edit_between_epochs_reaches_the_prefetched_batches(dataset):
    loader = Loader(dataset, crop := v2.CenterCrop(8), batch_size=8)
    for size in (8, 5, 7):
        crop.size = size, size
        assert images(loader).shape == (41, 3, size, size)


@pytest.mark.parametrize("processes", [True, False])
def test_an_edit_before_every_batch(dataset, processes, caplog):
    step = Add()
    step.scale = 0
    for batch in Loader(dataset, on_tensor(step), batch_size=1, processes=processes):
        assert batch["image"].unique().tolist() == [step.amount]
        step.amount += 1
    assert "cannot prefetch while Add changes" in caplog.text


def test_a_step_that_counts_its_calls_costs_no_prefetched_work(dataset):
    loader = Loader(dataset, v2.CenterCrop(8), batch_transform=(step := Add()), batch_size=4)
    assert [len(list(loader)) for _ in range(2)] == [11, 11]
    assert step.seen == ([4] * 10 + [1]) * 2
