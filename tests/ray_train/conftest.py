import pytest

from preprocessors import pack
from tests.pictures import class_folder


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return class_folder(tmp_path_factory.mktemp("folder"), 41)


@pytest.fixture(scope="package")
def packed(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("packed")
    pack(folder, path, shard_bytes=12000, progress=False)
    return path
