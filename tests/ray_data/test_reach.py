"""Secrets and file systems on their way to the tasks, and jobs that cannot reach their files."""

import os
import socket

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from pyarrow import fs
from ray.data.preprocessors import Chain
from werkzeug.wrappers import Response

from preprocessors import (
    Loader,
    Pipeline,
    TorchVisionPreprocessor,
    files,
    pack,
    predict,
    read_image_folder,
    read_packed,
)
from preprocessors.errors import Unreachable
from preprocessors.ray_data import skips
from tests.loader.support import ids, images
from tests.pictures import class_folder, encoded, evaluation, noise
from tests.ray_data.support import column
from tests.storage.conftest import s3, s3_endpoint, store, uri  # noqa: F401
from tests.storage.drawn import contents, flip_byte_of
from tests.storage.stores import upload
from tests.storage.test_paths import site  # noqa: F401

pytestmark = pytest.mark.usefixtures("ray_cluster")
NODE = socket.gethostname()


@pytest.fixture
def folder(tmp_path):
    return class_folder(tmp_path / "photos", 6)


def assert_same_images(dataset, folder):
    np.testing.assert_array_equal(np.stack(column(dataset)), images(Loader(folder, evaluation(), batch_size=8)))


def test_a_secret_reaches_the_tasks_and_no_column(uri, folder, tmp_path):  # noqa: F811
    uri = upload(folder, uri).replace(":secret@", ":hunter2@")
    listed, preprocessor = read_image_folder(uri).materialize(), TorchVisionPreprocessor(["image"], evaluation())
    assert_same_images(preprocessor.transform(listed), folder)
    pipe = Pipeline(evaluation())
    assert_same_images(listed.map_batches(lambda rows: rows | {"image": pipe(list(rows["image"])).numpy()}), folder)
    predictions = predict(listed, torch.nn.Flatten(), preprocessor=preprocessor).take_all()
    pack(listed, tmp_path / "packed", progress=False)
    assert len(predictions) == 6 and predictions[0]["path"].startswith("s3://")
    assert "hunter2" not in repr([listed.take_all(), predictions, contents(tmp_path / "packed"), listed.context])


def test_a_scraped_list_keeps_the_rows_of_hosts_that_refuse_or_are_dead(site, folder):  # noqa: F811
    def causes(*urls, **options):
        preprocessor = TorchVisionPreprocessor(["image"], evaluation(), error_column="error", **options)
        answers = predict(ray.data.from_arrow(pa.table({"image": urls})), torch.nn.Flatten(), preprocessor=preprocessor)
        return [row["error"] for row in answers.select_columns(["error"]).take_all()]

    url = f"{site.url}/photos/class0/0000.jpg"
    site.faults += [Response(status=403)]
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))  # and never listens
        *served, refused = causes(
            url, url, f"http://127.0.0.1:{dead.getsockname()[1]}/a.jpg?key=hunter2", filesystem="web"
        )
    (forbidden,) = filter(None, served)
    assert "403" in forbidden and "Refused" in refused and "hunter2" not in refused and len(site.requests) == 2
    site.faults += [Response(status=403)]
    with pytest.raises(Exception, match="filesystem='web'"):
        causes(url)


@pytest.mark.parametrize("shard_bytes", [1 << 27, 2000])
def test_a_remote_pack_is_read_and_transformed_in_one_task(uri, folder, shard_bytes):  # noqa: F811
    pack(folder, uri, shard_bytes=shard_bytes, progress=False)
    done = TorchVisionPreprocessor(["image"], evaluation()).transform(read_packed(uri)).materialize()
    assert "ReadPacked->MapBatches(TorchVisionPreprocessor)" in done.stats()
    assert_same_images(done, folder)


def test_every_reader_takes_a_filesystem(uri, folder):  # noqa: F811
    system, path = files.locate(upload(folder, uri).replace(":secret@", ":hunter2@"))
    listed, plain = read_image_folder(path, filesystem=system), TorchVisionPreprocessor(["image"], evaluation())
    pack(listed, f"{path}-packed", filesystem=system, progress=False)
    assert_same_images(plain.transform(read_packed(f"s3://{path}-packed", filesystem=system)), folder)

    paths = column(listed, "path")
    assert paths[0] == f"{path}/class0/0000.jpg"
    rows = [{"image": cell, "row_id": i} for i, cell in enumerate(paths)]
    own = TorchVisionPreprocessor(["image"], evaluation(), filesystem=system)
    assert_same_images(own.transform(ray.data.from_items(rows)), folder)
    assert own.transform_batch({"image": np.array(paths)})["image"].shape == (6, 3, 16, 16)
    found = predict(ray.data.from_items(rows), torch.nn.Identity(), preprocessor=plain, filesystem=system).materialize()
    assert column(found) == paths and np.array_equal(
        column(found, "prediction"), own.transform_batch({"image": paths})["image"]
    )
    assert b"hunter2" not in own.serialize() + ray.cloudpickle.dumps(Chain(own))


def test_a_union_of_two_filesystems_with_one_path(tmp_path):
    systems = [fs.SubTreeFileSystem(str(class_folder(tmp_path / str(n), n)), fs.LocalFileSystem()) for n in (3, 6)]
    first, second = (read_image_folder("class1", filesystem=system) for system in systems)
    assert TorchVisionPreprocessor(["image"], evaluation()).transform(first.union(second)).count() == 3


def test_a_folder_that_tasks_cannot_see_fails_the_job(folder, tmp_path):
    both = read_image_folder(class_folder(tmp_path / "other")).union(read_image_folder(folder))
    folder.rename(tmp_path / "elsewhere")
    preprocessor = TorchVisionPreprocessor(["image"], evaluation(), on_error="skip")
    with pytest.raises(Exception, match=f"{folder} is missing, empty or closed on {NODE}"):
        predict(both, torch.nn.Flatten(), preprocessor=preprocessor).take_all()
    with pytest.raises(Exception, match=f"{folder} is missing"):
        pack(both, tmp_path / "packed", on_error="skip", progress=False)


def test_a_file_that_only_the_drivers_node_has_is_no_bad_row(tmp_path, monkeypatch):
    skips.start(ray.data.range(1))
    skips.check_node_sees(str(tmp_path / "gone.jpg"))
    monkeypatch.setattr(os.path, "exists", lambda path: False)  # here, and not in the actor
    with pytest.raises(Unreachable, match=f"{NODE} cannot see {tmp_path}"):
        skips.check_node_sees(str(tmp_path))


def test_a_job_in_which_every_row_is_skipped_fails(folder, tmp_path):
    preprocessor = TorchVisionPreprocessor(["image"], evaluation(), on_error="skip")
    paths = [folder / "class0/0000.jpg", *(f"/no/such/{i}.jpg" for i in range(3))]
    listed = ray.data.from_items([{"image": str(path)} for path in paths], override_num_blocks=4)
    results = preprocessor.transform(listed)
    assert len(results.take_all()) == 1 and results.filter(lambda row: False).take_all() == []
    paths[0].unlink()
    for job in (results.take_all, lambda: results.write_parquet(tmp_path / "out")):
        with pytest.raises(Exception, match=f"Every row was skipped.*{NODE}.*does not exist"):
            job()

    pack([noise(9, 9)], tmp_path / "packed", raw=True, progress=False)
    flip_byte_of(tmp_path / "packed", noise(9, 9).tobytes())
    with pytest.raises(Exception, match=r"Every row was skipped.*damaged"):
        read_packed(tmp_path / "packed", on_error="skip").take_all()


def test_a_rerun_under_rays_checkpoints_packs_every_row(tmp_path, monkeypatch):
    paths = sorted(class_folder(tmp_path / "photos", 16).glob("*/*"))
    config = pytest.importorskip("ray.data.checkpoint").CheckpointConfig(
        id_column="row_id", checkpoint_path=str(tmp_path / "checkpoints")
    )
    monkeypatch.setattr(ray.data.DataContext.get_current(), "checkpoint_config", config)
    whole = paths[-1].read_bytes()
    paths[-1].write_bytes(b"")
    with pytest.raises(Exception, match=paths[-1].name):
        pack(read_image_folder(tmp_path / "photos", override_num_blocks=4), tmp_path / "packed", progress=False)
    paths[-1].write_bytes(whole)
    dataset = read_image_folder(tmp_path / "photos", override_num_blocks=4)
    pack(dataset, tmp_path / "packed", progress=False)
    assert ids(Loader(tmp_path / "packed", batch_size=8)) == list(range(16)) and dataset.context.checkpoint_config


def test_skipped_rows_stay_counted_when_the_actor_restarts(ray_cluster):
    rows = ray.data.from_items([{"image": b"no image"}, {"image": encoded(noise(8, 8))}])
    preprocessor = TorchVisionPreprocessor(["image"], evaluation(), on_error="skip")
    dataset = preprocessor.transform(rows)
    for executions in (1, 2):
        assert len(dataset.take_all()) == 1
        ray.kill(ray.get_actor(skips._NAME), no_restart=False)
        assert preprocessor.skipped == executions
