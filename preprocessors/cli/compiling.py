"""`tvprep compile`: fill the kernel cache, for this machine and for any other that a container image may run on.

The transform is run here, which shows the kernels and the types that it needs. Those are then compiled, and not run,
for each family of processors, so this machine need not belong to it.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torchvision.transforms import v2

import preprocessors
from preprocessors import jit
from preprocessors.cache_folders import cache_folders, cache_root
from preprocessors.cli.data import Data
from preprocessors.codecs import Decoding
from preprocessors.cpu_families import FAMILIES, Family
from preprocessors.packing import pack
from preprocessors.pipeline import Pipeline
from preprocessors.sources.shared.pack_lookup import Packs
from preprocessors.storage import describe
from preprocessors.storage.machine import usable_cores

_SIDE = 1024  # of the drawn images, which must hold the transform's crops
_ROWS = 512  # enough for a step that one row in a hundred takes
_BATCH = 8
_COMPILE = "import pickle, sys; from preprocessors import jit; jit.load(pickle.load(sys.stdin.buffer))"


def run(transforms: Sequence[Any], source: Data | None, portable: bool) -> dict[str, Any]:
    folder = cache_folders("kernels", 0o755)[0]
    if not os.access(folder, os.W_OK):
        raise OSError(f"The kernel cache {folder} cannot be written. Set TVPREP_CACHE_DIR to a folder that can.")
    sample = source and source.numbered(_ROWS)[0]
    with tempfile.TemporaryDirectory(prefix="tvprep-") as temporary:
        drawn = _DrawnData(Path(temporary))
        drawn.run(v2.RandomResizedCrop(8), _BATCH)  # the decoders, whether or not a transform takes these images
        drawn.look_up()
        for transform in transforms:
            try:
                drawn.run(transform, _ROWS)
            except (TypeError, ValueError) as error:
                if source is None:
                    error.add_note("That was on drawn images. Pass --source with data that the transform takes.")
                    raise
            if sample is not None:
                _load(sample, transform, _ROWS)
    kernels, families = list(jit.loaded()), FAMILIES if portable else ()
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda family: _compile_for(family, kernels), families))
    _open_to_all(folder)
    return {"folder": str(folder), "kernels": len(kernels), "processors": [family.name for family in families]}


class _DrawnData:
    """An image in each form that takes kernels of its own."""

    def __init__(self, folder: Path) -> None:
        self.pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
        self.pixels = np.array(picture := Image.fromarray(self.pixels).resize((_SIDE, _SIDE)))
        self.files, self.packs = folder / "files", [folder / "pack", folder / "raw"]
        (place := self.files / "class").mkdir(parents=True)
        (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
        picture.save(place / "plain.jpg")
        picture.save(place / "turned.jpg", exif=turned)
        picture.save(place / "progressive.jpg", progressive=True)
        picture.convert("L").save(place / "grey.jpg")
        picture.save(place / "plain.png", compress_level=1)
        pack(self.files, self.packs[0], progress=False)
        pack(self.files, self.packs[1], raw=True, progress=False)

    def look_up(self) -> None:
        """As a Ray task does for the seek index of a packed file."""
        known = str(self.packs[0]), describe(self.packs[0])["fingerprint"]
        Packs((known,)).encoded([min(self.files.glob("*/*")).read_bytes()], [0], Decoding())

    def run(self, transform: Any, rows: int) -> None:
        _load(Data(self.packs[1], {}), transform, rows)
        for source in (Data(self.files, {}), Data(self.packs[0], {})):
            _load(source, transform, _BATCH, exif=True, draft=True)
            _load(source, transform, _BATCH, memory_format=torch.channels_last)
        pipeline = Pipeline(transform, seed=0, layout="HWC")
        if not pipeline.plan().mixes:  # in two halves, as for a GPU
            for images in (sorted(self.files.glob("*/*")), [self.pixels]):
                half = pipeline.prepare(images, np.arange(len(images)), str)
                pipeline.finish(half.crops, half.table, str)


def _load(source: Data, transform: Any, rows: int, **options: Any) -> None:
    count = len(source.numbered(rows)[1])
    indices = np.random.default_rng(0).permutation(max(count, rows))[:rows] % count
    for _ in source.loader(
        transform, batch_size=_BATCH, shuffle=True, seed=0, indices=indices, processes=False, **options
    ):
        pass


def _compile_for(family: Family, kernels: list[Any]) -> None:
    """In a process of its own, since numba chooses its processor once."""
    path = os.pathsep.join([str(Path(preprocessors.__file__).parents[1]), *sys.path])
    variables = {"NUMBA_CPU_NAME": family.cpu, "NUMBA_CPU_FEATURES": family.features, "PYTHONPATH": path}
    command = [sys.executable, "-P", "-c", _COMPILE]
    done = subprocess.run(command, input=pickle.dumps(kernels), env=os.environ | variables, capture_output=True)
    if done.returncode:
        raise OSError(f"The kernels for {family.name} did not compile: {done.stderr.decode()[-500:]}")


def _open_to_all(folder: Path) -> None:
    """Whatever the umask, since an image often runs as another user than the one who built it."""
    for path in (cache_root(), folder, *folder.iterdir()):
        with contextlib.suppress(OSError):  # It is another user's.
            path.chmod(path.stat().st_mode | (0o055 if path.is_dir() else 0o044))
