import os

import pytest

from tests.manual import files


@pytest.fixture
def readers_folder(ray_cluster, tmp_path, monkeypatch):
    """The working folder. The shared Ray was started in another, so Ray's own calls get absolute paths."""
    files.draw(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results"))
    for name in "read_images", "read_parquet", "read_webdataset":
        monkeypatch.setattr(ray_cluster.data, name, from_here(getattr(ray_cluster.data, name)))
    write = ray_cluster.data.Dataset.write_parquet
    monkeypatch.setattr("ray.data.Dataset.write_parquet", lambda dataset, path: write(dataset, os.path.abspath(path)))
    return tmp_path


def from_here(read):
    return lambda path, **options: read(os.path.abspath(path), **options)
