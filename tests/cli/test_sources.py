"""Every command takes the sources and the targets that Python does."""

import gzip
import io
import json
import sys
import tarfile
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from preprocessors import Boxes, ExtraImage, KeyPoints, Loader, Mask, pack
from tests.cli.support import ROOT
from tests.pictures import class_folder, encoded, noise
from tests.storage.annotated import coco_file, coco_images

MODULE = """
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torchvision import datasets, transforms
from torchvision.transforms import v2

from preprocessors import Boxes, Mask, mix, rule

print("noise")
flip = v2.Compose([v2.RandomHorizontalFlip(1), v2.ToImage()])
classic = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
paths = [str(path.resolve()) for path in sorted(Path("photos").rglob("*.jpg"))]

folder = datasets.ImageFolder("photos")
transformed = datasets.ImageFolder("photos", classic)
decoded = [(PIL.Image.new("RGB", (12, 10), "red"), 0)] * 3
arrays = [(np.zeros((10, 12, 3), np.uint8), 0)] * 3
mixed = mix(["photos", "photos"], [1, 1])
folders = {"image": "scenes/images", "depth": "scenes/masks"}
empty = []


def frame():
    import pandas

    return pandas.DataFrame({"photo": paths, "label": 1})


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())


def generator():
    yield from ({"image": path} for path in paths)


def on_ray():
    from preprocessors import read_packed

    return read_packed("coco.packed")


class Outline:
    moved = 0

    def __init__(self, points):
        self.points = np.asarray(points, np.float32)


@rule(Outline)
def move(outline, step):
    Outline.moved += 1
    return Outline(step.map(outline.points))


plane = np.zeros((10, 12), np.uint8)
row = {"boxes": [[1.0, 2, 4, 4]], "names": ["cat"], "mask": plane, "depth": plane + 0.5, "joints": [[2.0, 3], [5, 3]]}
annotated = [row | {"image": decoded[0][0], "outline": [[0, 0], [4, 1]]}] * 2
declared = {"boxes": Boxes("XYWH"), "mask": Mask(), "depth": None, "outline": Outline}
"""
COCO = "coco/annotations/instances_val2017.json"
SOURCES = {  # the arguments, and the rows
    "tar": ("shards/*.tar --target seg.png=Mask", 2),
    "parquet": ("table.parquet --column photo", 2),
    "pairs": ("scenes/images --pair mask=scenes/marked --suffix mask=_mask", 1),
    "coco": (f"{COCO} --target boxes", 3),
    "csv": ("list.csv --path-header file --mode L", 2),
    "ffcv": ("data.beton", None),
    "raw pack": ("raw.packed", 12),
    "dataset": ("my_data:folder", 12),
    "pil": ("my_data.py:decoded", 3),
    "arrays": ("my_data:arrays", 3),
    "dict": ("my_data:folders --target depth=ExtraImage", 1),
    "frame": ("my_data:frame --column photo", 12),
    "hugging face": ("my_data:hugging_face", 12),
    "mix": ("my_data:mixed", 24),
    "generator": ("my_data:generator", 12),
    "ray": ("my_data:on_ray", 3),
}
BRIEFLY = "--rows", 2, "--seconds", 0, "--threads", 1


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_data.py").write_text(MODULE)
    photos = sorted(class_folder(tmp_path / "photos").rglob("*.jpg"))[:2]
    jpeg, mask = encoded(noise(20, 24), "JPEG"), encoded(noise(20, 24)[..., 0] // 64)
    for name, data in {"images/0.jpg": jpeg, "masks/0.png": mask, "marked/0_mask.png": mask}.items():
        Path("scenes", name).parent.mkdir(parents=True)
        Path("scenes", name).write_bytes(data)
    Path("shards").mkdir()
    for shard in range(2):
        with tarfile.open(f"shards/{shard}.tar", "w") as tar:
            for suffix, data in {"jpg": jpeg, "seg.png": mask}.items():
                (member := tarfile.TarInfo(f"{shard}.{suffix}")).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    pq.write_table(pa.table({"photo": [jpeg, jpeg], "label": [0, 1]}), "table.parquet")
    Path("list.csv").write_text("file,label\n" + "".join(f"{photo},cat\n" for photo in photos))
    Path("data.beton").write_bytes(gzip.decompress((ROOT / "tests/storage/drawn.beton.gz").read_bytes()))
    coco_images(Path("coco/val2017"))
    pack(coco_file(Path(COCO)), "coco.packed", targets=["boxes"], progress=False)
    pack("photos", "raw.packed", raw=True, progress=False)
    yield
    for name in "my_data", "_tvprep_my_data":
        sys.modules.pop(name, None)


@pytest.fixture
def result_of(tvprep):
    def run(*arguments):
        result = tvprep(*arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


@pytest.mark.parametrize("kind", SOURCES)
def test_every_command_takes_it(result_of, kind, request):
    if kind == "ray":
        request.getfixturevalue("ray_cluster")
    source, rows = SOURCES[kind][0].split(), SOURCES[kind][1] or len(Loader("data.beton", batch_size=1))
    info, packed = result_of("info", *source), result_of("pack", source[0], "out", *source[1:])
    assert info["rows"] == (None if kind in ("generator", "ray") else rows) and packed["rows"] == rows
    assert (info["targets"], info["classes"]) == (packed["targets"], packed["classes"])
    assert bool(info["targets"]) == (kind in ("tar", "pairs", "coco", "dict", "ray"))
    assert result_of("verify", *source) == {"rows": rows, "problems": []}
    assert any("RandomHorizontalFlip" in line for line in result_of("explain", "my_data:flip", *source)["plan"])
    assert len(result_of("preview", "my_data:flip", *source, "--rows", 2, "--draws", 2)["rows"]) == min(rows, 2)
    assert PIL.Image.open("tvprep-preview.png").width == 3 * 228 + 4
    recipe = "my_data:flip" if info["targets"] else "my_data:classic"
    assert result_of("bench", recipe, *source, *BRIEFLY)["largest_difference"] <= 1.01


def test_declarations_are_written_as_in_python(result_of):
    flags = [
        'boxes=Boxes("XYWH", labels=["names"])',
        "mask=Mask(fill=255)",
        "depth=ExtraImage",
        "joints=KeyPoints([(0, 1)])",
        "outline=None",
    ]
    result_of("pack", "my_data:annotated", "out", *(f"--target={flag}" for flag in flags))
    assert Loader("out", batch_size=1).targets == {
        "boxes": Boxes("XYWH", labels=["names"]),
        "mask": Mask(fill=255),
        "depth": ExtraImage(),
        "joints": KeyPoints([(0, 1)]),
    }


@pytest.mark.parametrize("flags", [["my_data:declared"], ["outline=my_data:Outline", "mask=Mask", "depth=None"]])
def test_a_kind_of_the_users_own_follows_the_image(result_of, flags):
    source = "my_data:annotated", *(f"--target={flag}" for flag in flags)
    assert "Outline" in result_of("info", *source)["targets"]["outline"]
    result_of("preview", "my_data:flip", *source, "--draws", 3)
    assert sys.modules["my_data"].Outline.moved >= 6
    assert result_of("bench", "my_data:flip", *source, *BRIEFLY)["largest_difference"] == 0


def test_a_files_functions_reach_rays_tasks(result_of, ray_cluster):
    Path("mapped.py").write_text(
        "from preprocessors import read_image_folder\n"
        "def add(row): return row | {'added': 1}\n"
        "def rows(): return read_image_folder('photos').map(add)\n"
    )
    assert "added" in result_of("info", "mapped.py:rows")["columns"]


def test_a_file_runs_once(tvprep):
    result = tvprep("explain", "my_data.py:flip", "my_data.py:annotated", "--target", "my_data.py:declared")
    assert (result.status, result.err) == (0, "noise\n")


def test_explain_shows_a_datasets_own_transform(result_of):
    assert any("Resize" in line for line in result_of("explain", "my_data:flip", "my_data:transformed")["plan"])


def test_verify_names_a_bad_file_which_the_others_can_skip(tvprep, result_of):
    Path("photos/class0/broken.jpg").write_bytes(b"no picture")
    result = tvprep("verify", "photos")
    (line,) = result.out.splitlines()
    assert result.status == 1 and line.startswith("Row") and "broken.jpg" in line
    assert len(result_of("preview", "my_data:flip", "photos", "--rows", 13, "--draws", 1, "--skip-bad")["rows"]) == 12


def test_a_file_system_holds_the_paths(result_of, tmp_path):
    store = f"from pyarrow import fs\nstore = fs.SubTreeFileSystem({str(tmp_path / 'scenes')!r}, fs.LocalFileSystem())"
    Path("stores.py").write_text(store)
    result_of("pack", "images", "out", "--filesystem", "stores.py:store")
    assert result_of("info", "out", "--filesystem", "stores.py:store")["rows"] == 1 and Path("scenes/out").is_dir()


def test_a_path_with_a_colon_is_a_path(result_of):
    Path("photos").rename("run:1")
    assert result_of("info", "run:1")["rows"] == 12


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("info table.parquet", "--column"),
        ("info my_data:missing", "Its names are:"),
        ("info my_data:flip", "is no source of rows"),
        ("preview my_data:flip my_data:empty", "no rows"),
        ("preview my_data:flip shards", "--target 'mask=Mask()'"),
        ("preview my_data:flip photos --column a --column b", "b=ExtraImage(colour=True)"),
        ("bench my_data:flip my_data:transformed", "a transform of its own"),
        ("pack my_data:annotated out --target my_data:declared", "cannot keep the class"),
        ("pack photos out --target boxes=Boxes(XYWH)", "is no declaration"),
        ("pack photos out --target boxes=Boxes", "format"),
        ("pack photos out --target boxes=print(1)", "is no declaration"),
        ("pack photos out --target boxes --target mask=Mask", "NAME=DECLARATION"),
        ("pack photos out --target my_data:Outline", "--target NAME=my_data:Outline"),
        ("pack photos out --suffix mask=_mask", "names no --pair"),
        ("info my_data:generator --target boxes", "boxes"),
        ("explain my_data:flip --no-targets", "without one"),
    ],
)
def test_a_mistake_is_one_line(tvprep, arguments, words):
    result = tvprep(*arguments.split())
    (line,) = result.err.removeprefix("noise\n").splitlines()
    assert (result.status, result.out) == (1, "") and words in line
