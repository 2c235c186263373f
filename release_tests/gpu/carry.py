"""Take along what a machine with only PyTorch and the usual scientific packages lacks."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from release_tests.gpu import CARRY, ROOT

PACKAGES = ["isal", "simplejpeg", "torchcodec>=1.0", "kornia", "kornia_rs", "pycocotools"]
MOST_BYTES = 64 << 20  # with the checkout's files
_PHOTO_BYTES = 24 << 20
_PLATFORMS = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 29)] + ["--platform=manylinux2014_x86_64"]
_PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"


def gather(photos: Path, python: str, also: list[str]) -> None:
    if photos.is_relative_to(CARRY):
        sys.exit(f"{CARRY} is made anew. Name the folder that the photos came from.")
    paths, room = jpegs_in(photos), _PHOTO_BYTES
    for name in "photos", "wheels":
        shutil.rmtree(CARRY / name, ignore_errors=True)
        (CARRY / name).mkdir(parents=True)
    for number, path in enumerate(paths):
        if (room := room - path.stat().st_size) < 0 and number:
            break
        shutil.copyfile(path, CARRY / "photos" / f"{number:05}.jpg")
    target = "--no-deps", "--only-binary=:all:", f"--python-version={python}", *_PLATFORMS
    if subprocess.run([*_PIP, "download", *target, "--dest", CARRY / "wheels", *PACKAGES, *also]).returncode:
        sys.exit("The wheels could not be downloaded.")
    listed = subprocess.run(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, capture_output=True)
    tree = [ROOT / os.fsdecode(name) for name in listed.stdout.split(b"\0")]
    own, others = (sum(path.stat().st_size for path in each if path.is_file()) for each in (CARRY.rglob("*"), tree))
    print(f"{CARRY} holds {own / 2**20:.1f} MiB, and {(own + others) / 2**20:.1f} MiB with the checkout's files.")
    if own + others > MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES >> 20} MiB. Take fewer photos or packages.")


def unpack(folder: Path) -> list[str]:
    """Install into `folder` the wheels of packages that this machine lacks, and name them."""
    wheels = [path for path in sorted(CARRY.glob("wheels/*.whl")) if not _is_installed(path.name.partition("-")[0])]
    if wheels:
        options = "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"
        subprocess.run([*_PIP, "install", *options, "--target", folder, *wheels], check=True)
    return ["-".join(path.name.split("-")[:2]) for path in wheels]


def jpegs_in(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    return paths or sys.exit(f"There are no JPEG files in {folder}. Name a folder of photos.")


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))
