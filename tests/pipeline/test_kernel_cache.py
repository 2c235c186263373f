"""Whatever state the kernel cache is in, a kernel gives the right result."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

import preprocessors
from preprocessors import cpu_families, jit, kernel_cache


def double(value):
    return 2 * value


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVPREP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "_folders", kernel_cache._folders.__wrapped__)
    return tmp_path / "kernels"


def is_loaded(value=21):
    """Run the kernel as a new process would, and tell whether it came from disk."""
    kernel = jit.kernel(double)
    assert kernel(value) == 2 * value
    return bool(kernel._cache_hits)


def stored(folder):
    return [path for path in folder.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:500] + bytes(200) + data[700:],
    ],
    ids=["empty", "cut", "zeroed", "a hole in the code"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    assert not is_loaded() and is_loaded()
    (path,) = stored(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert not is_loaded() and is_loaded()


def test_a_file_of_another_signature_is_not_taken(folder):
    is_loaded(1), is_loaded(1.5)
    first, second = stored(folder)
    shutil.copy(first, second)
    assert sorted([is_loaded(1), is_loaded(1.5)]) == [False, True]


def test_a_full_disk_is_done_without(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    is_loaded(1.5)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        outcomes = is_loaded(), is_loaded(), is_loaded(1.5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcomes == (False, False, True) and len(stored(folder)) == 1


def test_a_folder_that_is_deleted_meanwhile_is_done_without(folder):
    kernel = jit.kernel(double)
    shutil.rmtree(folder)
    assert kernel(21) == 42


def test_a_read_only_cache_is_used_and_added_to_elsewhere(folder, monkeypatch):
    is_loaded()
    before, access = sorted(folder.iterdir()), os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: path != folder and access(path, mode)
    )  # modes do not bind root
    assert is_loaded()
    assert not is_loaded(1.5) and is_loaded(1.5)
    assert sorted(folder.iterdir()) == before


def test_a_lock_that_is_never_released_is_given_up_on(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "LOCK_SECONDS", 0.1)
    is_loaded()
    (path,) = stored(folder)
    with FileLock(f"{path}.lock"):
        assert is_loaded()
        path.unlink()
        assert not is_loaded() and is_loaded()


def test_a_change_to_anything_that_a_kernel_imports_makes_a_new_kernel(tmp_path):
    package = tmp_path / "preprocessors"
    shutil.copytree(Path(preprocessors.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "relay").mkdir()
    (package / "relay" / "__init__.py").write_text("from preprocessors.constants import (\n    LEVEL,\n)\n")
    (package / "cpu" / "level.py").write_text(
        "from preprocessors import relay\nfrom preprocessors.jit import kernel\n"
        "@kernel\ndef level():\n    return relay.LEVEL\n"
    )

    def run(level):
        (package / "constants.py").write_text(f"LEVEL = {level}\n")
        command = [sys.executable, "-Bc", "from preprocessors.cpu.level import level; print(level())"]
        env = os.environ | {"TVPREP_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
        return int(done.stdout), "compiling" in done.stderr

    assert [run(59), run(100), run(100)] == [(59, True), (100, True), (100, False)]


def test_a_familys_kernel_serves_only_its_members(folder, monkeypatch):
    def is_loaded_on(cpu, features):
        codegen = type(jit.kernel(double).targetctx.codegen())
        monkeypatch.setattr(codegen, "magic_tuple", lambda _: ("triple", cpu, features))
        return is_loaded()

    monkeypatch.setattr(cpu_families, "FAMILIES", cpu_families._X86)
    _, avx512, avx2 = cpu_families.FAMILIES
    assert not is_loaded_on(avx2.cpu, avx2.features)
    assert is_loaded_on("znver3", f"{avx2.features},+sha,-avx512f")
    assert not is_loaded_on("ivybridge", avx2.features.replace("+avx2", "-avx2"))
    assert not is_loaded_on("skylake-avx512", avx512.features)  # whose registers are wider
    assert not is_loaded_on("knl", f"{avx2.features},+avx512f")
