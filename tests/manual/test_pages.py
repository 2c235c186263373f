"""Run the Python of the README and of each page, block after block, among drawn files."""

import sys
from pathlib import Path

import pytest
import ray.data

from preprocessors import Pipeline
from tests import pictures
from tests.manual import pages


def for_gpu():
    """Its blocks are fragments. Those of every other page are whole programs."""
    Path("tiny.jpg").write_bytes(pictures.encoded(pictures.noise(12, 16), "JPEG"))  # for Triton's interpreter
    transform = pictures.train(8)
    halves = {"cpu_pipe": Pipeline(transform), "gpu_pipe": Pipeline(transform, device="cuda")}
    rows = {"paths": ["tiny.jpg"], "samples": ["tiny.jpg"], "ids": [0], "epoch": 0}
    return halves | rows | {"Pipeline": Pipeline, "transform": transform}


@pytest.fixture(autouse=True)
def no_accelerator_left():
    """Its state is the whole process's."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("page", [page for page in pages.MANUAL if pages.code_blocks(page)], ids=pages.name)
def test_the_code_runs(page, readers_folder, request):
    if "import datasets\n" in page.read_text():
        request.getfixturevalue("offline_datasets")
    names = {"__name__": "__main__"} | (for_gpu() if page.name == "gpu.md" else {})
    for block in pages.code_blocks(page):
        assert "://" not in block, "This would reach for the network."
        before = dict(names)
        exec(compile(block, str(page), "exec"), names)
        for name, value in names.items():
            if isinstance(value, ray.data.Dataset) and value is not before.get(name):
                assert value.take_all(), name  # which runs it
