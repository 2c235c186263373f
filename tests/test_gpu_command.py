"""`python -m release_tests.gpu`, as far as it needs no GPU."""

import time

import pytest

from release_tests.gpu import results
from release_tests.gpu.results import KORNIA, OURS, V2
from release_tests.gpu.runner import Runner


@pytest.mark.parametrize(
    ("figures", "doubt", "ending"),
    [
        ({OURS: 1000, V2: 10, KORNIA: 100}, None, "10.00× Kornia: meets 10×"),
        ({OURS: 1000, V2: 101, KORNIA: 10}, None, "9.90× torchvision v2: MISSES 10×"),
        ({OURS: 1000, V2: 10}, None, "not judged, with no figure for Kornia"),
        ({V2: 10, KORNIA: 10}, None, "not judged, with no figure for tvprep"),
        ({OURS: 1000, V2: 10, KORNIA: 10}, "the checks did not pass", "not judged, as the checks did not pass"),
    ],
)
def test_a_target_is_met_only_against_every_peer(figures, doubt, ending, tmp_path):
    results.begin(tmp_path)
    for who, value in figures.items():
        results.record(tmp_path, case=results.resident("train"), who=who, value=value)
    first, *others = results.summary(results.read(tmp_path), doubt)
    assert first.endswith(ending) and not any("meets" in line for line in others)


def test_a_part_that_hangs_is_ended_and_reported(tmp_path):
    (tmp_path / "hangs.py").write_text("import time\ntime.sleep(1000)\n")
    runner = Runner(tmp_path, {"PYTHONPATH": str(tmp_path)})
    process = runner.start("part", ["hangs"], cores=1)
    assert not runner.finish("part", process, time.monotonic()) and not runner.passed and process.returncode < 0
    assert list(results.summary(results.read(tmp_path), None))[-1] == "part: OUT OF TIME"
