"""The long runs of the shard fuzzer, of killed writers and of a store that stays down. Pass -s for the figures."""

import time

import pytest

from preprocessors import Loader
from tests.loader.support import ids
from tests.storage.conftest import s3, s3_endpoint, store, uri  # noqa: F401
from tests.storage.drawn import pack
from tests.storage.kills import kill_writers
from tests.storage.test_fuzz import run_fuzzer
from tests.storage.test_store_faults import ROWS, SMALL


def test_a_million_mutated_shards():
    print(run_fuzzer(cases=1_000_000, seed=1, timeout=3600))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_hundred_kills(tmp_path):
    print(outcomes := kill_writers(tmp_path, 100))
    assert outcomes["nothing"] and outcomes["older"]


def test_a_store_that_stalls_for_good(store, uri, tmp_path):  # noqa: F811
    loader = Loader(pack(ROWS, uri, **SMALL), batch_size=2, cache_dir=tmp_path)
    store.spoil(("GET",), "/000000-", store.stall)
    start = time.monotonic()
    with pytest.raises(OSError, match="Cannot fetch the shard"):
        list(loader)
    print(f"gave up after {time.monotonic() - start:.0f} s")
    store.mend()
    assert ids(loader) == list(range(9))
