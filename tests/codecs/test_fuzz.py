import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def fuzz(cases, bounds_checks, seed=0):
    result = subprocess.run(
        [sys.executable, "-m", "tests.codecs.fuzz", str(cases), str(seed)],
        cwd=ROOT,
        env=os.environ | {"NUMBA_BOUNDSCHECK": str(int(bounds_checks))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    wanted = ["one_file refused", "one_file compared", "several_files declined", "several_files compared"]
    wanted += ["one_png refused", "one_png compared"]
    wanted += [] if bounds_checks else ["whole_pipeline refused", "whole_pipeline decoded"]
    assert all(outcome in result.stdout for outcome in wanted), result.stdout
    return result.stdout


def test_mutated_files_and_indexes_stay_in_bounds():
    fuzz(15_000, bounds_checks=True)


def test_the_kernels_as_shipped_touch_no_fence():
    fuzz(3_000, bounds_checks=False)


def test_a_fence_stops_a_read_one_byte_too_far():
    code = "import ctypes, tests.codecs.fenced as f; a = f.Fenced().take(5); ctypes.string_at(a.ctypes.data, {})"
    codes = [subprocess.run([sys.executable, "-c", code.format(n)], cwd=ROOT).returncode for n in (5, 6)]
    assert codes[0] == 0 and -codes[1] in (signal.SIGSEGV, signal.SIGBUS)
