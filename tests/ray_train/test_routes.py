import logging
import os
import random
import shutil
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from ray.data import Preprocessor
from ray.data.collate_fn import ArrowBatchCollateFn, NumpyBatchCollateFn, PandasBatchCollateFn
from ray.data.preprocessors import Chain, Concatenator, LabelEncoder, OneHotEncoder
from ray.train import DataConfig
from torchvision.transforms import v2

from preprocessors import Pipeline, TorchTrainer, TorchVisionPreprocessor, pack, read_image_folder, read_packed
from preprocessors.loader.ranks import Ranks
from preprocessors.ray_data.streams import passes
from preprocessors.ray_train.fused import FusedFeed, FusedShard
from preprocessors.ray_train.splits import ExactSplits, shuffled
from preprocessors.ray_train.streamed import StreamedShard
from tests import annotated
from tests.pictures import evaluation, train
from tests.ray_train.support import assert_same_rows, batches, by_row, feed, shard, trainer

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Undeclared(Preprocessor):
    _is_fittable = False

    def _transform_numpy(self, batch):
        return batch | {"brightest": batch["image"].max(axis=(1, 2, 3))}


def ours(transform=None, columns=("image",), *outputs, **options):
    return TorchVisionPreprocessor(list(columns), transform or train(), *outputs, **{"seed": 3} | options)


def changed(packed):
    return read_packed(packed, override_num_blocks=1).limit(41)


def on_each_route(preprocessor, packed, position=None):
    routes = (packed, False), (changed(packed), False), (packed, True)
    return [shard(preprocessor, data, "valid", position, in_tasks) for data, in_tasks in routes]


@pytest.mark.parametrize(
    "preprocessor",
    [
        ours(),
        ours(None, ["image", "image"], ["a", "b"], id_column="path", epoch=7),
        ours({"near": train(), "far": evaluation()}),
        Chain(Concatenator(["label"], "wide"), ours(), ours(v2.GaussianNoise()), Undeclared()),
    ],
    ids=["plain", "renamed", "views", "chain"],
)
def test_both_routes_give_the_same_rows(preprocessor, packed):
    fused, streamed, in_tasks = on_each_route(preprocessor, packed, {"epoch": 2})
    assert (type(fused), type(streamed), type(in_tasks)) == (FusedShard, StreamedShard, StreamedShard)
    rows = by_row(batches(fused))
    assert len(rows) == 41
    assert_same_rows(rows, by_row(batches(streamed, 5)))
    assert_same_rows(rows, by_row(batches(in_tasks, 5)))
    assert fused.classes == streamed.classes == ["class0", "class1", "class2"]
    assert fused.epoch == streamed.epoch == 3


@pytest.mark.parametrize("size", [16, None])
@pytest.mark.parametrize("targets", [annotated.TARGETS, None], ids=["declared", "stored"])
def test_targets_follow_on_both_routes(size, targets, tmp_path):
    rows, transform = [annotated.row(seed) for seed in range(9)], annotated.recipe(size=size)
    pack(rows, tmp_path, targets=annotated.TARGETS, progress=False)
    preprocessor = ours(transform, seed=0, targets=targets, params_column="params")
    fused, *others = (list(batches(each, 4)) for each in on_each_route(preprocessor, tmp_path, {"epoch": 1}))
    expected = list(annotated.expected(transform, rows, epoch=1))
    for streamed in others:
        assert_same_rows(by_row(fused), by_row(streamed))
        for found, wanted in zip(annotated.rows_of(streamed), expected, strict=True):
            annotated.assert_same(found, wanted)
            assert found["boxes"].canvas_size == found["image"].shape[1:]
        for one, other in zip(fused, streamed, strict=True):
            assert {name: type(own) for name, own in one.items()} == {name: type(own) for name, own in other.items()}


@pytest.mark.gpu
def test_both_routes_finish_on_the_device(folder, packed):
    expected = Pipeline(train(), seed=3)(sorted(folder.glob("*/*.jpg"))[:4], range(4))
    for each in on_each_route(ours(), packed):
        batch = next(iter(batches(each, 4, device="cuda")))
        torch.testing.assert_close(batch["image"].cpu(), expected, rtol=0, atol=1.01 / 255 / 0.224)


def test_labels_are_mixed_in_the_worker(packed):
    mixing = ours(batch_transform=v2.MixUp(num_classes=3))
    fused, streamed, in_tasks = (by_row(batches(each)) for each in on_each_route(mixing, packed))
    assert fused[13]["label"].shape == (3,)
    assert_same_rows(fused, streamed)
    assert_same_rows(fused, in_tasks)


def test_lists_of_numbers_become_tensors_as_in_rays_iterators(folder, tmp_path):
    files = sorted(folder.glob("*/*.jpg"))[:2]
    lists = {"even": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32())), "uneven": [[1], [2, 3]]}
    table = pa.table({"image": [file.read_bytes() for file in files], **lists})
    pack(ray.data.from_arrow(table), tmp_path, progress=False)
    for data in (tmp_path, changed(tmp_path)):
        (batch,) = batches(shard(ours(), data, "valid"))
        torch.testing.assert_close(batch["even"], torch.tensor([[1.0, 2], [3, 4]]))
        assert [row.tolist() for row in batch["uneven"]] == lists["uneven"]


def test_only_files_or_uint8_travel_on_the_ray_data_route(folder, packed):
    enlarging = ours(train(224), ["image"], ["big"])
    (files,) = trainer(enlarging, train=changed(packed))._plan()[1].values()
    assert {row["image"] for row in files.take(41)} == {path.read_bytes() for path in folder.glob("*/*.jpg")}
    (crops,) = trainer(enlarging, in_tasks=True, train=changed(packed))._plan()[1].values()
    table = crops.take_batch(41, batch_format="pyarrow")
    assert "image" not in table.column_names
    assert table["big"].nbytes < 41 * (28 * 32 * 3 + 400)  # the uint8 of the source at most, and a note


def test_a_dataset_without_images_is_shuffled_afresh_in_few_blocks():
    rows = shuffled(ray.data.from_arrow([pa.table({"n": range(n, n + 16)}) for n in range(0, 256, 16)]), 0)
    first, second = ([block["n"].tolist() for block in rows.iter_batches(batch_size=None)] for _ in range(2))
    assert len(first) == 2 and sorted(first[0] + first[1]) == list(range(256))
    assert set(first[0]) not in map(set, second)
    assert max(first[0][:16]) - min(first[0][:16]) > 128


@pytest.mark.parametrize("reseeds", [True, False], ids=["as installed", "as Ray 2.53"])
def test_torchs_seed_repeats_the_orders_of_a_dataset_without_images(reseeds, monkeypatch):
    def orders(seed, epochs):
        torch.manual_seed(seed)
        rows = ray.data.from_arrow([pa.table({"n": range(n, n + 128)}) for n in (0, 128, 256)]).map_batches(slowly)
        planned = trainer({"valid": ours()}, train=rows, valid=images)._plan()[1]
        (shares,) = ExactSplits(DataConfig([]), "train").configure({"train": planned["train"]}, 1, None, None)
        return [[row["n"] for row in shares["train"].iter_rows()] for _ in range(epochs)]

    def slowly(rows):
        time.sleep(random.random() / 30)
        return rows

    if not reseeds:
        monkeypatch.delattr(ray.data, "RandomSeedConfig", raising=False)
    images = ray.data.from_items([{"image": b""}])
    first, second = orders(0, 2)
    assert orders(0, 2) == [first, second] and sorted(first) == list(range(384))
    assert len(set(first[:32]) & set(second[:32])) < 16 and orders(1, 1) != [first]


def test_what_decides_the_shuffle_of_more_rows_than_the_buffer(packed, monkeypatch):
    def order(dataset, local=None, **options):
        feeds, streamed = TorchTrainer(print, preprocessor=ours(), datasets={"train": dataset}, **options)._plan()
        own = StreamedShard(feeds["train"], streamed["train"].iterator(), Ranks(), {})
        found = list(by_row(batches(own, local_shuffle_buffer_size=local)))
        assert sorted(found) == list(range(41))
        return found

    monkeypatch.setattr(passes, "_MANY_ROWS", 5)
    stored = read_packed(packed, override_num_blocks=4).materialize()
    with pytest.raises(ValueError, match=r"only blocks.*shuffle_buffer=.*loader_options"):
        order(stored.filter(lambda row: True), 5)
    assert np.ptp(order(stored, loader_options={"shuffle_buffer": 5})[:10]) <= 10 < np.ptp(order(stored)[:10])
    assert order(stored, shuffle_dataset=False) == list(range(41))
    assert list(range(10)) != (mixed := order(stored, 5, shuffle_dataset=False)[:10]) and max(mixed) <= 10


def test_the_log_says_which_route_and_why(folder, packed, tmp_path, caplog):
    pack(folder, tmp_path / "raw", raw=True, progress=False)
    (tmp_path / "list.csv").write_text("path,label\n" + "".join(f"{p},{p.parent.name}\n" for p in folder.glob("*/*")))
    encoder = LabelEncoder("label")
    encoder.stats_ = {"unique_values(label)": {0: 0, 1: 1, 2: 2}}
    cases = [
        (ours(), str(packed), "fused route, because it is a packed dataset"),
        (ours(), read_packed(packed), "fused route, because it is a packed dataset"),
        (ours(), lambda: read_image_folder(folder), "fused route, because it is a folder"),
        (ours(), tmp_path / "list.csv", "fused route, because it is a CSV manifest"),
        (Chain(encoder, ours()), folder, "fused route"),
        (ours(), changed(packed), "Ray Data route, because it is not a path"),
        (Chain(Undeclared(), ours()), packed, "Ray Data route, because Undeclared comes first"),
        (Chain(encoder, ours(batch_transform=v2.MixUp(num_classes=3))), packed, "LabelEncoder comes first"),
        (Chain(ours(None, ["image"], ["a"]), ours(None, ["image"], ["b"])), packed, "reads the stored images too"),
        (ours(None, ["path"]), folder, "'path' is not stored as an image column"),
        (ours(), read_packed(packed, on_error="skip"), "read_packed skips damaged rows"),
        (ours(lambda image: image.permute(2, 0, 1), callable_layout="HWC"), tmp_path / "raw", "as an HWC tensor"),
        (encoder, packed, "has no TorchVisionPreprocessor"),
    ]
    for preprocessor, dataset, line in cases:
        caplog.clear()
        with caplog.at_level(logging.INFO, "tvprep.train"):
            feeds, streamed = trainer(preprocessor, train=dataset)._plan()
        (message,) = [record.message for record in caplog.records if record.name == "tvprep.train"]
        assert line in message
        assert isinstance(feeds.get("train"), FusedFeed) == ("fused" in line) == (not streamed)
    assert len(by_row(batches(shard(ours(), tmp_path / "list.csv")))) == 41


def test_members_are_fitted_once_on_train_without_decoding(folder, packed, tmp_path):
    class Counted(OneHotEncoder):
        fits = 0

        def _fit(self, dataset):
            type(self).fits += 1
            return super()._fit(dataset)

    driver = os.getpid()

    def on_the_driver_only(image):
        assert os.getpid() == driver
        return image

    encoder = Counted(["label"])
    chain = Chain(ours(v2.Compose([evaluation(), on_the_driver_only])), encoder)
    few = read_image_folder(folder, override_num_blocks=1).limit(3)  # all of one class
    made = trainer({"train": chain, "valid": chain}, train=read_packed(packed, override_num_blocks=1), valid=few)
    made._loader_options = {"processes": False}
    made._plan()
    batch = next(iter(batches(FusedShard(made._plan()[0]["train"], Ranks(), {}), 41)))
    assert Counted.fits == 1
    assert torch.equal(batch["label"].argmax(1), batch["row_id"] * 3 // 41)


def test_the_arguments_of_iter_torch_batches(packed):
    rows = shard(ours(evaluation()), packed, "valid")
    assert [len(batch["path"]) for batch in batches(rows, 20, prefetch_batches=4)] == [20, 20, 1]
    assert len(batches(rows, 20, drop_last=True)) == len(list(batches(rows, 20, drop_last=True))) == 2
    (whole,) = batches(rows, None, local_shuffle_buffer_size=9, local_shuffle_seed=1)
    assert next(iter(batches(rows, dtypes=torch.float16)))["label"].dtype == torch.float16
    cast = next(iter(batches(rows, dtypes={"image": torch.bfloat16})))
    assert (cast["image"].dtype, cast["label"].dtype) == (torch.bfloat16, torch.int64)
    for base, kind in [
        (NumpyBatchCollateFn, dict),
        (ArrowBatchCollateFn, pa.Table),
        (PandasBatchCollateFn, pd.DataFrame),
    ]:
        collate = type("Collate", (base,), {"__call__": lambda self, batch: batch})()
        batch = next(iter(batches(rows, collate_fn=collate)))
        assert isinstance(batch, kind) and len(batch["image"]) == 8
    (arrays,) = rows.iter_batches(batch_size=41)
    assert np.array_equal(arrays["image"], whole["image"]) and list(arrays["path"]) == whole["path"]
    with pytest.raises(ValueError, match="collate_fn cannot be used with dtypes"):
        batches(rows, collate_fn=collate, dtypes=torch.float16)
    with pytest.raises(ValueError, match="batch_size must be a positive integer"):
        batches(rows, 0)


def test_a_bad_row_shortens_a_batch_and_takes_no_step_away(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for path in sorted(copy.glob("*/*.jpg"))[:3]:
        path.write_bytes(b"")
    preprocessor = ours(on_error="skip")
    sent = feed(preprocessor, copy)
    shares = [list(batches(FusedShard(sent, Ranks(rank, 2), {}), 4)) for rank in range(2)]
    assert len(shares[0]) == len(shares[1])
    assert sorted(row for share in shares for batch in share for row in batch["row_id"].tolist()) == [*range(3, 41)]
    assert preprocessor.skipped == 3

    for path in sorted(copy.glob("*/*.jpg"))[4:8]:
        path.write_bytes(b"")
    first, second, *_ = batches(shard(Chain(preprocessor, Undeclared()), copy, "valid"), 4)
    assert (first["brightest"].shape, second["brightest"].shape, second["image"].shape) == ((1,), (0,), (0, 3, 16, 16))


def test_a_worker_names_a_dataset_that_it_cannot_see_or_that_differs(folder, packed, tmp_path):
    copy = shutil.copytree(packed, tmp_path / "packed")
    sent = feed(ours(), copy)
    sent.check_visible()
    shutil.rmtree(copy)
    with pytest.raises(FileNotFoundError, match=f"cannot see {copy}, the dataset 'train'. Put it on a shared"):
        sent.check_visible()
    pack(folder, copy, max_side=16, progress=False)
    with pytest.raises(ValueError, match="finds other rows"):
        list(batches(FusedShard(sent, Ranks(), {})))


def test_a_later_member_may_read_the_stored_images(packed):
    chain = Chain(ours(None, ["image"], ["a"]), ours(evaluation(), ["image"], ["b"]))
    rows = by_row(batches(shard(chain, packed, "valid")))
    assert set(rows[7]) == {"a", "b", "label", "path", "row_id"}
    assert_same_rows(rows, by_row(batches(shard(chain, packed, "valid", in_tasks=True))))
