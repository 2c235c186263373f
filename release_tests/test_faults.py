"""The long runs of the shard fuzzer and of killed writers: pytest -s release_tests/test_faults.py"""

import pytest

from tests.storage.kills import kill_writers
from tests.storage.test_fuzz import run_fuzzer


def test_a_million_mutated_shards():
    print(run_fuzzer(cases=1_000_000, seed=1, timeout=3600))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_hundred_kills(tmp_path):
    print(outcomes := kill_writers(tmp_path, 100))
    assert outcomes["nothing"] and outcomes["older"]
