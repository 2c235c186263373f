import tempfile

import pytest
import ray.train

from preprocessors import TorchVisionPreprocessor, files, read_image_folder
from tests.pictures import evaluation
from tests.ray_train.test_fit import run
from tests.storage.conftest import s3, s3_endpoint, store, uri  # noqa: F401
from tests.storage.stores import upload

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_secrets_reach_the_workers_on_both_routes_and_no_checkpoint(uri, folder, packed, tmp_path):  # noqa: F811
    def loop(config):
        counts = {}
        for name in ("train", "valid", "test"):
            batches = list(ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=8))
            assert "ter2" not in repr(batches)
            counts[name] = sum(len(batch["image"]) for batch in batches)
        with tempfile.TemporaryDirectory() as path:
            ray.train.report(counts, checkpoint=ray.train.Checkpoint.from_directory(path))

    uri = uri.replace(":secret@", ":hunter2@")
    photos, remote = upload(folder, files.join_uri(uri, "photos")), upload(packed, files.join_uri(uri, "pack"))
    result = run(
        loop,
        tmp_path,
        datasets={"train": remote, "valid": photos, "test": read_image_folder(photos).limit(8)},
        preprocessor=TorchVisionPreprocessor(["image"], evaluation(), filesystem=files.locate(uri)[0]),
        loader_options={"cache_dir": tmp_path / "cache", "cache_bytes": 30_000},
    )
    assert (result.metrics["train"], result.metrics["valid"]) == (21, 21)
    written = [path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert len(written) > 2 and b"hunter2" not in b"".join(written)
