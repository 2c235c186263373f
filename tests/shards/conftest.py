import pytest

from preprocessors.sources.shards import parquet, tar
from release_tests.s3_server import s3_server


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Not TVPREP_CACHE_DIR, which would move the kernels too."""
    folder = tmp_path_factory.mktemp("cache")
    for module in ("sources.shards.contents", "storage.reading.cache"):
        monkeypatch.setattr(f"preprocessors.{module}.cache_folders", lambda *_: [folder])
    return folder


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.getbasetemp()) as s3:
        yield s3


@pytest.fixture
def uri(server, tmp_path_factory):
    """That of any temporary path, in an S3 bucket."""
    return lambda path: server.uri(str(path.relative_to(tmp_path_factory.getbasetemp())))


@pytest.fixture
def many(monkeypatch):
    """More than two shards are too many to count at once, and each row group is a piece."""
    monkeypatch.setattr(tar, "_FEW_LOCAL_BYTES", 0)
    monkeypatch.setattr(tar, "_FEW_REMOTE_BYTES", 0)
    monkeypatch.setattr(parquet, "_FEW_LOCAL", 2)
    monkeypatch.setattr(parquet, "_FEW_REMOTE", 2)
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 1)
