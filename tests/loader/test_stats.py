"""`loader.stats()`, on a clock that only the test moves."""

import json

import PIL.Image
import pytest
from torchvision.transforms import v2

from preprocessors import Loader, timing
from preprocessors.loader import stats
from tests.pictures import on_tensor


@pytest.fixture
def folder(tmp_path):
    for number in range(6):
        PIL.Image.new("RGB", (20, 20)).save(tmp_path / f"{number}.jpg")
    (tmp_path / "3.jpg").write_bytes(b"<html>")
    return tmp_path


def test_waiting_is_told_from_the_callers_own_time(folder, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stats, "perf_counter", lambda: now[0])
    loader = Loader(folder, batch_size=2, on_error="skip")
    monkeypatch.setattr(loader._maker.pipeline, "note_skipped", lambda *_: now.insert(0, now[0] + 1))  # while it waits
    for _ in range(2):
        for _ in loader:
            now[0] += 3
        now[0] += 100  # validation
    found = loader.stats(reset=True)
    assert json.loads(json.dumps(found)) == found
    del found["stages"]
    assert found == {"batches": 6, "rows": 10, "skipped": 2, "seconds": 24, "waiting": 6, "waiting_share": 0.25}
    assert loader.stats()["batches"] == loader.stats()["waiting_share"] == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("steps", [[], [on_tensor(abs)]])
def test_each_stage_that_runs_is_counted(folder, steps, device):
    loader = Loader(folder, v2.Compose([v2.Resize(8), *steps]), batch_size=2, on_error="skip", device=device)
    next(batches := iter(loader))
    loader.stats(reset=True)  # the others come from threads or processes
    list(batches)
    counted = {stage for stage, seconds in loader.stats()["stages"].items() if seconds > 0}
    assert counted == {"read", "decode", "kernels", "other", *(["user code"] if steps else [])}


def test_a_stage_does_not_count_those_inside_it(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", iter(range(99)).__next__)
    with timing.timed() as watch, timing.stage("targets"), timing.stage("kernels"), timing.stage(None):
        pass
    assert {stage: spent for stage, spent in watch.seconds.items() if spent} == {"other": 2, "targets": 2, "kernels": 2}
