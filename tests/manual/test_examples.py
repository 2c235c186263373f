"""Run each script in examples/ as its docstring says, on drawn files and with stand-ins for downloaded models."""

import functools
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import timm

from tests.manual import models
from tests.manual.pages import ROOT

COCO = "coco/annotations/instances_val2017.json"
RUNS = {  # the arguments, and what the script must print
    "classify_folder.py": ("photos/valid answers", r"Wrote 2 rows to answers, and skipped 0"),
    "detect_with_augmentation.py": (f"{COCO} coco/val2017 --size 32", r"fused: mAP \d\.\d+ on 3 photos"),
    "draw_targets.py": (f"{COCO} drawn.jpg", r"Wrote drawn.jpg"),
    "image_text_pairs.py": ("shards shards/*.tar --side 32 --batch-size 2", r"step 0: 32×32, loss \d"),
    "fine_tune_hugging_face.py": ("photos --epochs 2", r"epoch 1: accuracy \d\.\d+ on 2 images of 2 classes"),
    "ray_chain.py": ("photos/train", r"image \(6, 3, 224, 224\) label \(6,"),
    "segment_two_folders.py": ("", r"epoch 3: mean IoU 0\.[89]"),
    "train_detector.py": (f"{COCO} --steps 2 --batch-size 2", r"step 1: \d+ boxes, loss \d"),
    "train_with_loader.py": ("", r"epoch 3: accuracy (0\.9|1)"),
    "train_with_ray.py": ("", r"in validation, and (0\.9|1)\S+ on new pictures"),
}


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda script: script.name)
def test_it_runs(script, readers_folder, ray_cluster, monkeypatch, capsys, request):
    arguments, expected = RUNS[script.name]
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create_model(name, channels=(8, 8, 8, 8)))
    if "import datasets" in script.read_text():
        request.getfixturevalue("offline_datasets")
    else:
        monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(DetrForObjectDetection=models.Detr))
    monkeypatch.setattr(ray_cluster, "init", functools.partial(ray_cluster.init, ignore_reinit_error=True))
    monkeypatch.setattr(sys, "argv", [str(script), *arguments.split()])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)
