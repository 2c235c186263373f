import subprocess
import sys

import pytest


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from preprocessors.cli import main; assert main(['--help']) == main([]) == 0;"
        "assert not {'torch', 'ray', 'numba', 'numpy'} & set(sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(command in out for command in ("demo", "pack", "info", "verify"))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("unpack", 2, "No such command 'unpack'"),
        ("pack 0.tar 1.tar out", 2, "in quotes"),
        ("pack .", 2, "Missing argument"),
        ("pack . out --quality 101", 2, "--quality"),
        ("pack . out --quality 90 --raw", 1, "--raw stores pixels and --quality stores JPEGs"),
        ("pack missing out", 1, "does not exist"),
        ("info .", 1, "holds no images"),
        ("verify missing", 1, "missing"),
        ("demo missing", 1, "does not exist"),
        ("demo .", 1, "holds no images"),
        ("demo --sheet missing/sheet.png", 1, "a folder that exists"),
        ("demo --sheet sheet.txt", 1, "a .png or .jpg file"),
    ],
)
def test_a_mistake_is_one_line(tvprep, tmp_path, monkeypatch, arguments, status, words):
    monkeypatch.chdir(tmp_path)
    result = tvprep(*arguments.split())
    (line,) = result.err.splitlines()
    assert (result.status, result.out) == (status, "")
    assert line.startswith("tvprep: ") and words in line


def test_the_demo_says_that_it_needs_ray(tvprep, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert tvprep("demo").err == "tvprep: The demo needs Ray. Install tvprep with its `ray` extra.\n"
