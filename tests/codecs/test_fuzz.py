import os
import subprocess
import sys
from pathlib import Path


def test_mutated_files_and_indexes_stay_in_bounds():
    result = subprocess.run(
        [sys.executable, "-m", "tests.codecs.fuzz", "15000"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert all(outcome in result.stdout for outcome in ("refused", "decoded", "compared"))
