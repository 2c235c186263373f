import pytest

from tests.loader.support import packed
from tests.pictures import class_folder


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return class_folder(tmp_path_factory.mktemp("folder"), 41)


@pytest.fixture(scope="package")
def dataset(folder, tmp_path_factory):
    """The 41 rows of `folder`, in several shards."""
    return packed(folder, tmp_path_factory.mktemp("packed"), shard_bytes=6000)


@pytest.fixture(scope="package")
def raw(folder, tmp_path_factory):
    return packed(folder, tmp_path_factory.mktemp("raw"), raw=True)


@pytest.fixture(scope="package")
def files(folder):
    return sorted(folder.glob("*/*.jpg"))
