"""The preprocessor in Ray's tasks."""

import io
import json
import random
import tarfile
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from PIL import Image
from ray.data.preprocessors import Chain, LabelEncoder, StandardScaler
from torchvision.transforms import v2

from preprocessors import Encode, Pipeline, TorchVisionPreprocessor, read_image_folder
from preprocessors.ray_data import chunking, internals
from preprocessors.ray_data.folders import ListingDatasource
from preprocessors.ray_data.streams.order import Pass
from preprocessors.sources import SourceOptions
from preprocessors.sources.shared.listed_files import ListedFiles
from tensor_extension import to_arrow, to_numpy
from tests.pictures import chw, class_folder, distinct, encoded, evaluation, finish, noise, train
from tests.ray_data.support import RAY, column, copies

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_a_folder_gives_the_pixels_of_a_pipeline(tmp_path):
    dataset = read_image_folder(class_folder(tmp_path))
    assert dataset.schema().names == ["image", "label", "path", "row_id"] and dataset.count() == 12
    transformed = TorchVisionPreprocessor(["image"], train(), seed=5, epoch=2).transform(dataset).materialize()
    assert "ReadImageFolder->MapBatches(TorchVisionPreprocessor)" in transformed.stats()
    expected = Pipeline(train(), seed=5)(sorted(tmp_path.glob("*/*")), ids=range(12), epoch=2)
    assert np.array_equal(column(transformed), expected)
    assert column(transformed, "label") == [0] * 4 + [1] * 4 + [2] * 4
    assert json.loads(transformed.schema().base_schema.metadata[b"tvprep.classes"]) == ["class0", "class1", "class2"]


def test_many_long_class_names_go_with_one_task_only(tmp_path):
    classes = ["class0", "class1", "class2", *(f"{'é' * 100}{number}" for number in range(10_000))]
    dataset = read_image_folder(class_folder(tmp_path), classes)
    tasks = internals.unchanged_datasource(dataset).get_read_tasks(4)
    assert [task.schema is not None for task in tasks] == [True, False, False, False]
    assert json.loads(dataset.schema().base_schema.metadata[b"tvprep.classes"]) == classes
    assert len(TorchVisionPreprocessor(["image"], evaluation()).transform(dataset).take_all()) == 12


@pytest.mark.parametrize(("rows", "most_tasks"), [(256_000, 128), (1_281_167, 160)])
def test_a_long_listing_is_read_in_few_tasks_that_each_take_rows_of_every_class(rows, most_tasks, monkeypatch):
    labels = pa.array(np.arange(rows) * 1000 // rows)
    source = ListedFiles(
        "/", SourceOptions(), "/", pa.repeat("/a.jpg", rows).cast(pa.large_string()), {"label": labels}
    )
    tasks = (reader := ListingDatasource(source)).get_read_tasks(reader.default_blocks())
    assert len(tasks) <= most_tasks and sum(task.metadata.num_rows for task in tasks) == rows
    monkeypatch.setattr(internals, "announcement", lambda: Pass(order=1))
    (block,) = tasks[0]()
    assert len(block["label"].unique()) > 800


def test_rays_writers_take_grey_images_of_several_sizes(tmp_path):
    files = [encoded(noise(20 + 10 * row, 30, seed=row)) for row in range(3)]
    rows = ray.data.from_arrow(pa.table({"image": files, "name": ["a", "b", "c"]}))
    expected = [np.asarray(Image.open(io.BytesIO(file)).convert("L")).tolist() for file in files]
    arrays, pngs = (
        TorchVisionPreprocessor(["image"], last, mode="L").transform(rows) for last in (np.asarray, Encode("PNG"))
    )
    arrays.write_images(str(tmp_path / "images"), "image", "png")
    pngs.write_webdataset(str(tmp_path / "shards"), encoder=lambda row: {"png": row["image"]})
    with tarfile.open(*(tmp_path / "shards").iterdir()) as shard:
        members = [io.BytesIO(shard.extractfile(member).read()) for member in shard]
    for written in (tmp_path / "images").iterdir(), members:
        assert sorted((np.asarray(Image.open(file)).tolist() for file in written), key=len) == expected


def test_flat_folders_and_fixed_classes(tmp_path):
    class_folder(tmp_path)
    assert read_image_folder(tmp_path / "class1").schema().names == ["image", "path", "row_id"]
    dataset = read_image_folder(tmp_path, ["absent", "class2", "class1", "class0"])
    assert {(row["path"].split("/")[-2], row["label"]) for row in dataset.take_all()} == {
        ("class2", 1),
        ("class1", 2),
        ("class0", 3),
    }


def test_seeded_draws_differ_by_block_and_epoch_and_a_rerun_repeats_them():
    def two_epochs():
        dataset = TorchVisionPreprocessor(["image"], train(), seed=1).transform(copies())
        return np.array([*column(dataset, by="n"), *column(dataset, by="n")])

    first = two_epochs()
    assert distinct(first) == 64
    assert np.array_equal(first, two_epochs())


@pytest.mark.parametrize("seed", [None, 1])
def test_user_code_draws_differently_in_each_task_and_epoch(seed):
    def roll(image):
        rolled = torch.tensor(
            [torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()], dtype=torch.float64
        )
        for reseed in (torch.manual_seed, np.random.seed, random.seed):  # as a careless import would
            reseed(0)
        return rolled

    dataset = TorchVisionPreprocessor(["image"], roll, seed=seed).transform(copies(4, 1))
    assert len(np.unique([column(dataset, by="n") for _ in range(2)])) == 2 * 4 * 3


def test_in_a_chain_between_rays_own():
    rows = [{"image": encoded(noise(30, 30, seed=i)), "name": "ab"[i % 2], "x": float(i), "n": i} for i in range(6)]
    offset = 2.0  # a closure, in fresh workers
    transform = v2.Compose([v2.ToImage(), lambda x: 255 - x, evaluation(), lambda x: x + offset])
    chain = Chain(LabelEncoder("name"), TorchVisionPreprocessor(["image"], transform), StandardScaler(["x"]))
    result = chain.fit_transform(ray.data.from_items(rows)).materialize()
    expected = np.stack([transform(chw(noise(30, 30, seed=i))) for i in range(6)])
    np.testing.assert_allclose(column(result, by="n"), expected, atol=1e-5)
    assert column(result, "name", "n") == [0, 1] * 3 and np.mean(column(result, "x", "n")) == pytest.approx(0)
    first, ours, last = (Chain.deserialize(chain.serialize()) if RAY >= (2, 55) else chain).preprocessors
    frame = pd.DataFrame(rows)
    for members, batch in [
        ((first, ours, last), pa.Table.from_pylist(rows)),
        ((last, ours, first), pa.Table.from_pylist(rows)),
        ((first, ours, last), frame.copy()),
        ((last, ours, first), {name: frame[name].to_numpy() for name in frame}),
    ]:
        done = Chain(*members).transform_batch(batch)
        images = to_numpy(done["image"]) if isinstance(done, pa.Table) else [np.asarray(row) for row in done["image"]]
        np.testing.assert_allclose(images, expected, atol=1e-5)
        assert np.array(done["name"]).tolist() == [0, 1] * 3 and np.mean(done["x"]) == pytest.approx(0)


@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_shapes_and_types_survive_any_split(batch_size):
    arrays = [noise(*size, seed=i) for i, size in enumerate([(6, 5), (6, 5), (6, 7), (6, 7), (9, 8), (5, 5)])]
    blocks = [pa.table({"image": to_arrow(arrays[i : i + 2]), "row_id": [i, i + 1]}) for i in (0, 2, 4)]
    dataset = TorchVisionPreprocessor(["image"], v2.ToImage()).transform(
        ray.data.from_arrow(blocks), batch_size=batch_size
    )
    for result, array in zip(column(dataset.repartition(1)), arrays, strict=True):
        np.testing.assert_array_equal(result, chw(array).numpy(), strict=True)


def test_grey_follows_the_colour_rows_of_its_block():
    arrays = [noise(9, 8)[None, ..., 0], noise(7, 8)]  # as Ray merges a 2-D row with 3-D ones
    dataset = ray.data.from_arrow(pa.table({"image": to_arrow(arrays), "row_id": [0, 1]}))
    results = column(TorchVisionPreprocessor(["image"], v2.CenterCrop(6), batch_size=1).transform(dataset))
    assert [result.shape for result in results] == [(3, 6, 6)] * 2


def test_a_bad_file_is_named_or_skipped_and_counted(tmp_path):
    cut = class_folder(tmp_path) / "class1" / "0005.jpg"
    cut.write_bytes(cut.read_bytes()[:700])
    with pytest.raises(Exception, match=r"Row 5, column 'image' \(.*0005.jpg\)"):
        TorchVisionPreprocessor(["image"], train()).transform(read_image_folder(tmp_path)).materialize()
    preprocessor = TorchVisionPreprocessor(["image"], train(), on_error="skip")
    result = preprocessor.transform(read_image_folder(tmp_path)).materialize()
    assert column(result, "label") == [0] * 4 + [1] * 3 + [2] * 4
    assert preprocessor.skipped == 1


def test_mistakes_fail_on_the_driver(tmp_path):
    dataset, lock = read_image_folder(class_folder(tmp_path)), threading.Lock()

    def guarded(image):
        with lock:
            return image

    with pytest.raises(KeyError, match=r"no column 'img'.*'image'"):
        TorchVisionPreprocessor(["img"], train()).transform(dataset)
    with pytest.raises(KeyError, match="no column 'key'"):
        TorchVisionPreprocessor(["image"], train(), id_column="key").transform(dataset)
    with pytest.raises(TypeError, match="'label' holds int64"):
        TorchVisionPreprocessor(["label"], train()).transform(dataset)
    with pytest.raises(ValueError, match="cannot hold bfloat16"):
        TorchVisionPreprocessor(["image"], v2.Compose(finish(torch.bfloat16))).transform(dataset)
    with pytest.raises(TypeError, match="guarded cannot be pickled"):
        TorchVisionPreprocessor(["image"], v2.Compose([train(), guarded])).transform(dataset)


def test_a_block_of_paths_is_emitted_in_pieces(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(noise(8, 8)))
    preprocessor = TorchVisionPreprocessor(["image"], train(224))
    block = pa.table({"image": [str(tmp_path / "a.png")] * 100})
    emitted = [piece.results["image"] for piece in chunking.in_chunks(preprocessor.stages.feeder, block, None)]
    assert sum(map(len, emitted)) == 100 and max(piece.nbytes for piece in emitted) <= chunking.CHUNK_BYTES


def test_rays_private_interfaces_are_as_we_expect():
    def report(batch):
        task = internals.current_task()
        return {"seen": [f"{internals.in_worker()} {internals.execution_number()} {task.number} {task.notes}"]}

    dataset = ray.data.range(2, override_num_blocks=2).map_batches(report, batch_size=None)
    seen = {row["seen"] for _ in range(2) for row in dataset.iter_rows()}
    assert seen == {f"True {execution} {task} {{}}" for execution in (0, int(RAY >= (2, 54))) for task in (0, 1)}
    assert internals.current_task() is None and not internals.in_worker()

    class Probe(internals.PlainPreprocessor):
        def transform_dataset(self, dataset, batch_size, resources):
            return batch_size, resources

        def transform_local(self, batch):
            return "local"

    assert Probe().fit(dataset).transform(dataset, batch_size=3, memory=9) == (3, {"memory": 9})
    assert type(Probe.deserialize(Probe().serialize())) is Probe and Probe().transform_batch({}) == "local"
