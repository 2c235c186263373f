"""The slips of a first program are answered with what to do next."""

import json
from pathlib import Path

import pytest
from torch.utils.data import Dataset
from torchvision.transforms import v2

from preprocessors import Boxes, Loader
from tests.pictures import encoded, noise


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    Path("images/a.jpg").write_bytes(encoded(noise(8, 8)))
    Path("labels.xlsx").touch()
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 8, "width": 8}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    Path("coco.json").write_text(json.dumps(coco))


@pytest.mark.parametrize(
    ("source", "options", "error", "remedy"),
    [
        ("images", {"num_workers": 2}, TypeError, "Loader has no option 'num_workers'.*threads="),
        ("images", {"pin_memory": True}, TypeError, "Leave it out; device='cuda'"),
        ("images", {"shufle": True}, TypeError, "Did you mean shuffle="),
        ("images", {"verbose": True}, TypeError, r"help\(Loader\)"),
        ("images", {"batch_size": None}, ValueError, "no default batch_size"),
        ("images", {"targets": ["boxes"]}, ValueError, "Pass a COCO file or a dict of folders"),
        ("images", {"transform": v2.SanitizeBoundingBoxes()}, TypeError, "such as a COCO JSON file"),
        ("images/*.jpg", {}, FileNotFoundError, "take a pattern: pass the folder"),
        ("labels.xlsx", {}, NotADirectoryError, r"also read \.csv"),
        (["a.jpg"], {}, ValueError, "starts from the working directory"),
        (Dataset, {}, TypeError, r"is a class.*Dataset\(\.\.\.\)"),
        ("coco.json", {"targets": ["boxes", "labels"]}, ValueError, "Their labels come with them"),
        ("coco.json", {"targets": {"boxes": Boxes}}, ValueError, r"Declare Boxes\('XYXY'\)"),
        ({"image": "images", "boxes": "coco.json"}, {}, FileNotFoundError, "a source by itself, with image_folder="),
    ],
)
def test_the_error_gives_the_remedy(source, options, error, remedy):
    with pytest.raises(error, match=remedy):
        next(iter(Loader(source, **{"batch_size": 1, **options})))
