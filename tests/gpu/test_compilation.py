"""The kernels as an H100 would get them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def python(*arguments):
    """Without the interpreter."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def report():
    done = python(str(Path(__file__).with_name("ahead_of_time.py")))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_no_size_filter_border_or_layout_compiles_again(report):
    assert [kernel["name"] for kernel in report["for_sizes"]] == ["fill_taps", "resample"]


def test_every_variant_compiles_to_lean_code(report):
    taps, *variants = report["for_types"]
    assert not taps["fused_float64"]
    assert len(variants) == 22
    for kernel in variants:
        assert kernel["registers"] < 64 and not kernel["stack"], "too few warps fit, or it spills"
        assert not kernel["shared"] and not kernel["float64"]


def test_the_cpu_loads_no_triton_and_cuda_without_a_gpu_says_so():
    done = python(
        "-c",
        "import sys, torch; from preprocessors import Pipeline; loaded = set(sys.modules)\n"
        "assert 'preprocessors.gpu' not in loaded and 'torchcodec' not in loaded and not torch.cuda.is_initialized()\n"
        "torch.cuda.is_available = lambda: False; Pipeline(None, device='cuda')",
    )
    assert "RuntimeError: device='cuda' needs an NVIDIA GPU" in done.stderr
