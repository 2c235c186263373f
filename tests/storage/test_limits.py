"""Past a limit comes a refusal, within a cap on memory and processor time."""

import base64
import json
import multiprocessing
import os
import resource
from pathlib import Path

import pyarrow as pa
import pytest

from preprocessors import BadRowError
from preprocessors.storage import DatasetError
from tests.storage.drawn import encoded, open_source, pack, picture, read_all

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
IMAGE = encoded(picture(0))


def refused_within_caps(attempt, error, message):
    """In a process that may take 20 seconds of a processor and 1 GiB more than this one has."""

    def capped():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        with pytest.raises(error, match=message):
            attempt()

    child = multiprocessing.get_context("fork").Process(target=capped)
    child.start()
    child.join()
    return child.exitcode == 0


def nested(depth, wrap, value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.fixture
def manifest(tmp_path):
    return pack([{"image": IMAGE, "x": 1}], tmp_path / "packed") / "tvprep.json"


def test_a_huge_manifest(manifest):
    os.truncate(manifest, 1 << 33)
    assert refused_within_caps(lambda: open_source(manifest.parent), OSError, "limit for a manifest")


def test_no_dataset_is_written_that_is_past_that_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("preprocessors.storage.format.directory.MOST_MANIFEST_BYTES", 2000)
    with pytest.raises(OSError, match="fewer, larger shards"):
        pack([IMAGE] * 20, tmp_path, shard_bytes=1)
    assert not (tmp_path / "tvprep.json").exists()


def test_a_manifest_of_deeply_nested_json(manifest):
    manifest.write_text("[" * 1_000_000)
    assert refused_within_caps(lambda: open_source(manifest.parent), DatasetError, "is damaged")


def test_a_manifest_with_a_deeply_nested_column(manifest):
    fields = json.loads(manifest.read_text())
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(fields["schema"])))
    schema = schema.set(1, pa.field("x", nested(500, pa.list_, pa.int64())))
    manifest.write_text(json.dumps(fields | {"schema": base64.b64encode(schema.serialize()).decode()}))
    assert refused_within_caps(lambda: open_source(manifest.parent), DatasetError, "is damaged")


def test_a_manifest_that_claims_rows_it_has_not(manifest):
    fields = json.loads(manifest.read_text())
    fields["shards"][0] |= {"rows": 1 << 40, "bytes": 1 << 44}
    manifest.write_text(json.dumps(fields | {"rows": 1 << 40}))
    assert refused_within_caps(lambda: open_source(manifest.parent), DatasetError, "cut off")


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"a": value}])
def test_nested_values(tmp_path, wrap):
    def pack_nested(depth):
        return pack([{"image": IMAGE, "x": nested(depth, wrap)}], tmp_path / str(depth), threads=1)

    assert read_all(pack_nested(63)).columns["x"] == [nested(63, wrap)]
    assert refused_within_caps(lambda: pack_nested(64), TypeError, "Row 0: field 'x' nests .* more than 63")
    assert refused_within_caps(lambda: pack_nested(5000), BadRowError, "Row 0: .*recursion")


def test_links_that_double_at_every_level(tmp_path):
    for level in range(35):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    assert refused_within_caps(lambda: open_source(tmp_path / "0"), ValueError, "more than 1,000 ways")
