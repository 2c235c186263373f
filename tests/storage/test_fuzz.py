import os
import subprocess
import sys
from pathlib import Path


def run_fuzzer(cases, seed, timeout):
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-m", "tests.storage.fuzz", str(cases), str(seed)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_mutated_shards_and_manifests_give_an_error_or_the_right_values():
    outcomes = run_fuzzer(cases=10_000, seed=0, timeout=300)
    for outcome in (
        "\nrows: bad rows",
        "forged rows: read",
        "\nmetadata: read",
        "\nmetadata: refused",
        "manifest: read",
    ):
        assert outcome in outcomes
