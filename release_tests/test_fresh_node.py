"""After `tvprep compile`, no interface compiles a kernel, also on another processor than the image was built on.

pytest -s release_tests/test_fresh_node.py
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from preprocessors.cpu_families import FAMILIES

ROOT = Path(__file__).parents[1]
PROGRAM = """
import pathlib, sys, ray, torch
from preprocessors import *
from ray.train import RunConfig, ScalingConfig
from benchmarks.recipes import RECIPES
from tests.pictures import class_folder

work, transform = sys.argv[1], RECIPES[sys.argv[2]]
folder, packed = str(class_folder(pathlib.Path(work, "folder"), 64)), f"{work}/packed"
ray.init(address="local", num_cpus=3, include_dashboard=False, logging_level="ERROR")
pack(read_image_folder(folder), packed, progress=False)
preprocessor = TorchVisionPreprocessor(["image"], transform)
for source in (folder, packed):
    list(Loader(source, transform, batch_size=16, shuffle=True))
filtered = read_packed(packed).filter(lambda row: True)
for dataset in (read_image_folder(folder), filtered, ray.data.read_images(folder, mode="RGB")):
    preprocessor.transform(dataset).materialize()
    predict(dataset, torch.nn.AdaptiveAvgPool2d(1), preprocessor=preprocessor).materialize()

def loop():
    for name in ("train", "filtered"):
        list(ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=16))

datasets = {"train": packed, "filtered": filtered}
TorchTrainer(
    loop,
    datasets=datasets,
    preprocessor=dict.fromkeys(datasets, preprocessor),
    scaling_config=ScalingConfig(num_workers=1),
    run_config=RunConfig(storage_path=f"{work}/runs"),
).fit()
ray.shutdown()
"""


@pytest.mark.parametrize("recipe", ["train", "eval", "randaugment"])
def test_nothing_is_compiled(tmp_path, recipe):
    def python(*arguments, **variables):
        shared = {"TVPREP_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "0"}
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=os.environ | shared | variables, check=True)
        return {path.name for path in (tmp_path / "cache/kernels").iterdir() if path.suffix != ".lock"}

    (tmp_path / "own.py").write_text(f"from benchmarks.recipes import RECIPES\ntransform = RECIPES[{recipe!r}]\n")
    builder = {"NUMBA_CPU_NAME": FAMILIES[-1].cpu, "NUMBA_CPU_FEATURES": FAMILIES[-1].features}  # the least capable
    command = "import tvprep_command; raise SystemExit(tvprep_command.main())"
    compiled = python("-c", command, "compile", "own:transform", **builder)
    assert python("-c", PROGRAM, tmp_path, recipe) - compiled == set()
