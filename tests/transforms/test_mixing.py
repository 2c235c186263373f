"""MixUp and CutMix."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from preprocessors import Pipeline
from tests.gpu.support import needs_cuda
from tests.pictures import chw, noise

LABELS = torch.arange(5)


def batch(side):
    return torch.stack([chw(noise(side, side + 3, seed=i)) for i in range(5)]) / 255


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])  # torch mixes, not a kernel
@pytest.mark.parametrize("side", [9, 80])
def test_mixup_is_torchvisions_with_the_same_weight(side, device):
    images, mixup = batch(side), v2.MixUp(num_classes=5)
    mixed, labels = Pipeline(None, batch_transform=mixup, seed=0, device=device)(images, labels=LABELS)
    params = {"labels": LABELS, "batch_size": 5, "lam": labels[0, 0].item()}
    torch.testing.assert_close(mixed.cpu(), mixup.transform(images, params))
    torch.testing.assert_close(labels.cpu(), mixup.transform(LABELS, params))
    assert torch.equal(images, batch(side))


@pytest.mark.parametrize("seed", range(5))
def test_cutmix_weighs_labels_by_the_area_that_moved(seed):
    images = LABELS.to(torch.uint8).view(5, 1, 1, 1).expand(5, 3, 20, 30)
    mixed, labels = Pipeline(None, batch_transform=v2.CutMix(num_classes=5), seed=seed)(images, labels=LABELS.tolist())
    shares = torch.stack([torch.bincount(image.flatten(), minlength=5) / image.numel() for image in mixed])
    torch.testing.assert_close(labels, shares)
    assert set(mixed[0].unique().tolist()) <= {0, 4}


@pytest.mark.parametrize("kind", [v2.MixUp, v2.CutMix])
def test_weights_are_distributed_as_torchvisions(kind):
    torch.manual_seed(0)
    transform, images = kind(alpha=0.4, num_classes=5), batch(20)
    pipe = Pipeline(None, batch_transform=transform, seed=0)
    ours = [pipe(images, labels=LABELS)[1][0, 0].item() for _ in range(600)]
    theirs = [transform(images, LABELS)[1][0, 0].item() for _ in range(600)]
    assert stats.ks_2samp(np.round(ours, 4), np.round(theirs, 4), method="asymp").pvalue > 1e-3


def test_a_choice_between_them_is_made_for_the_whole_batch_and_repeats_with_a_seed():
    images = LABELS.float().view(5, 1, 1, 1).expand(5, 1, 20, 20)
    either = v2.RandomChoice([v2.CutMix(num_classes=5), v2.MixUp(num_classes=5)])
    pipe = Pipeline(None, batch_transform=either, seed=0)
    results = [pipe(images, range(5), epoch, labels=LABELS) for epoch in range(30)]
    blended = [{bool((image % 1).any()) for image in mixed} for mixed, _ in results]
    assert {True} in blended and {False} in blended and {True, False} not in blended
    assert all(map(torch.equal, pipe(images, range(5), 7, labels=LABELS), results[7]))


def test_a_skipped_row_takes_its_label_along():
    pipe = Pipeline(None, batch_transform=v2.MixUp(num_classes=5), on_error="skip")
    mixed, labels = pipe([batch(9)[0], None, batch(9)[2]], labels=[0, 1, 2])
    assert len(mixed) == 2 and labels[:, [0, 2]].sum(dim=1).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Pipeline(v2.MixUp()), "MixUp mixes the rows.*batch_transform"),
        (lambda: Pipeline(None, batch_transform=v2.MixUp())(batch(9)), "need labels"),
        (lambda: Pipeline(None, batch_transform=v2.MixUp())(batch(9), labels=LABELS), "MixUp.*num_classes=None"),
        (lambda: Pipeline(None, batch_transform=v2.CutMix(num_classes=3))(batch(9), labels=LABELS), "from 0 to 4"),
        (
            lambda: Pipeline(None, batch_transform=v2.MixUp(num_classes=5))(batch(9).byte(), labels=LABELS),
            "needs floats",
        ),
        (lambda: Pipeline(None, batch_transform=v2.MixUp())(batch(9), labels=list("abcde")), "must be numbers"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
