"""Aspect-ratio buckets, and the image sizes that they go by."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from preprocessors import Boxes, Loader
from preprocessors.loader.cuts import Leg, by_bucket
from tests.loader.support import ids, packed, pixels, saved, take
from tests.pictures import encoded, noise
from tests.storage.conftest import s3, s3_endpoint  # noqa: F401
from tests.storage.stores import upload

BUCKETS = [(16, 16), (12, 20), (20, 12), (8, 32)]
FLIP = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip()])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of many sizes and three formats. Some lie on their side, and one has its size after a long comment."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for i, size in enumerate(rng.integers(9, 60, (45, 2))):
        exif, form = Image.Exif(), ("JPEG", "JPEG", "PNG", "WEBP")[i % 4]
        exif[0x0112] = 6 if i % 3 == 0 else 1
        comment = {"comment": b"x" * 60_000} if i == 1 else {}
        (root / f"{i:02}.{form.lower()}").write_bytes(encoded(noise(*size, seed=i), form, exif=exif, **comment))
    return root


def upright(photos):
    return [ImageOps.exif_transpose(Image.open(path)) for path in sorted(photos.iterdir())]


def fitted(image, height, width, buckets=BUCKETS):
    bucket = min(buckets, key=lambda sides: abs(math.log(sides[0] / sides[1] * width / height)))
    scale = max(bucket[0] / height, bucket[1] / width)
    return F.center_crop(F.resize(image, [round(height * scale), round(width * scale)]), list(bucket))


@pytest.mark.parametrize("kind", ["folder", "pack", "raw", "remote", "remote raw", "paths", "pictures", "arrays"])
def test_sizes_are_those_that_the_transform_gets(photos, kind, tmp_path, request):
    pictures = upright(photos)
    source = {
        "folder": lambda: photos,
        "paths": lambda: [{"image": path} for path in sorted(photos.iterdir())],
        "pictures": lambda: pictures,
        "arrays": lambda: list(map(np.asarray, pictures)),
    }.get(kind, lambda: packed(photos, tmp_path / "pack", raw="raw" in kind, shard_bytes=30_000))()
    if "remote" in kind:
        upload(source, source := request.getfixturevalue("s3")("sizes"))
    loader = Loader(source, batch_size=4, cache_dir=tmp_path / "cache")
    assert loader.dataset.image_sizes.tolist() == [[image.height, image.width] for image in pictures]


def test_sizes_follow_exif_and_indices_and_a_bad_row_has_none(photos, tmp_path):
    stored = [list(Image.open(path).size[::-1]) for path in sorted(photos.iterdir())]
    assert Loader(photos, batch_size=1, exif=False, indices=[3, 0]).dataset.image_sizes.tolist() == [
        stored[3],
        stored[0],
    ]
    (tmp_path / "a.jpg").write_bytes(b"junk")
    (tmp_path / "b.jpg").write_bytes(encoded(noise(9, 30), "JPEG"))
    loader = Loader(tmp_path, batch_size=2, buckets=BUCKETS, on_error="skip")
    assert loader.dataset.image_sizes.tolist() == [[0, 0], [9, 30]] and ids(loader) == [1] and loader.skipped == 1


def test_each_image_covers_its_nearest_bucket(photos):
    loader, pictures = Loader(photos, batch_size=4, buckets=BUCKETS, shuffle=True), upright(photos)
    batches = list(loader)
    assert sorted(ids(batches)) == list(range(45)) and len(batches) == len(loader)
    for batch in batches:
        wanted = [fitted(F.to_image(pictures[row]), *pictures[row].size[::-1]) for row in ids([batch])]
        torch.testing.assert_close(batch["image"], torch.stack(wanted), rtol=0, atol=1)
    assert sum(len(batch["image"]) < 4 for batch in batches) <= len(BUCKETS)
    assert "buckets" in loader.explain() and ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_of_buckets_with_one_ratio_the_nearest_in_area_counts():
    loader = Loader([noise(n, n) for n in (7, 40, 9, 30)], batch_size=2, buckets=[(8, 8), (32, 32)])
    assert [(ids([batch]), batch["image"].shape[-1]) for batch in loader] == [([0, 2], 8), ([1, 3], 32)]


def test_boxes_follow_and_predictions_go_back():
    rows = [{"image": noise(30, 60 + i), "boxes": np.array([[25.0, 5, 35, 20]])} for i in range(3)]
    options = {"targets": {"boxes": Boxes("XYXY")}, "params_column": "params"}
    loader = Loader(rows, batch_size=3, buckets=BUCKETS, **options)
    [batch] = loader
    for i, (found, back) in enumerate(
        zip(batch["boxes"], loader.inverse(batch["boxes"], batch["params"]), strict=True)
    ):
        boxes = tv_tensors.BoundingBoxes(rows[i]["boxes"], format="XYXY", canvas_size=(30, 60 + i))
        torch.testing.assert_close(found, fitted(boxes, 30, 60 + i), check_dtype=False, atol=0.01, rtol=0)
        torch.testing.assert_close(back, boxes, check_dtype=False, atol=0.01, rtol=0)


def test_an_epoch_resumes_twice_on_other_ranks_with_the_same_pixels(photos):
    def ranks(count, batch_size, state=None):
        options = {"batch_size": batch_size, "shuffle": True, "seed": 5, "buckets": BUCKETS, "world_size": count}
        loaders = [Loader(photos, FLIP, rank=rank, **options) for rank in range(count)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        return loaders

    whole, found, state = pixels(ranks(1, 4)[0]), [], None
    for count, batch_size, steps in (2, 3, 2), (2, 3, 1), (3, 2, 1), (1, 5, 99):
        loaders = ranks(count, batch_size, state)
        found += [row for loader in loaders for row in pixels(take(loader, steps))]
        state = saved(loaders[-1])
    assert sorted(found) == sorted(whole)
    with pytest.raises(ValueError, match="part-way"):
        take(loader := ranks(1, 4)[0], 1)
        Loader(photos, batch_size=4, shuffle=True, buckets=BUCKETS[:2]).load_state_dict(saved(loader))


@settings(max_examples=150)
@given(st.lists(st.integers(0, 4), max_size=90), st.integers(1, 5), st.integers(1, 6), st.booleans(), st.booleans())
def test_ranks_take_equal_steps_of_one_bucket_each(buckets, ranks, size, drop_last, lockstep):
    buckets = np.array(buckets, np.uint8)
    cuts, others = (
        [by_bucket(order, [Leg(ranks, size, drop_last, 0)], rank, lockstep) for rank in range(ranks)]
        for order in (buckets, buckets[::-1])
    )
    batches = [[own.share(*marks) for marks in zip(own.marks, own.marks[1:], strict=False)] for own in cuts]
    flat = [batch for own in batches for batch in own if len(batch)]
    rows = [row for batch in flat for row in batch]
    assert len(rows) == len(set(rows)) == cuts[0].marks[-1]
    assert all(len(set(buckets[batch])) == 1 and size * drop_last <= len(batch) <= size for batch in flat)
    assert [own.steps(0) for own in cuts] == [own.steps(0) for own in others]
    assert len({own.steps(0) for own in cuts}) == 1 or not (lockstep or drop_last)
    assert drop_last or len(buckets) - len(rows) < (ranks if lockstep else 1)


def test_a_rank_keeps_nearly_to_its_own_positions():
    buckets = np.random.default_rng(0).integers(0, 5, 40_000)
    assert (by_bucket(buckets, [Leg(4, 16, False, 0)], 1, True).positions % 4 == 1).mean() > 0.98


@pytest.mark.parametrize("buckets", [[], (16, 16), [(16, 0)], [(16.0, 8)], [(1, 2, 3)], [(4, 4), (4,)]])
def test_bad_buckets_are_refused(photos, buckets):
    with pytest.raises(ValueError, match="list of \\(height, width\\)"):
        Loader(photos, batch_size=2, buckets=buckets)
