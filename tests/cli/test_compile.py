"""release_tests/test_fresh_node.py begins with an empty cache, and has Ray and other processors too."""

import json
from pathlib import Path

from PIL import Image

from tests.cli.support import write


def test_a_transform_that_refuses_drawn_images_needs_a_source(tvprep, tmp_path):
    write(tmp_path / "large.py", "from torchvision.transforms import v2\ncrop = v2.RandomCrop(1100)\n")
    refused = tvprep("compile", f"{tmp_path}/large.py:crop", "--no-portable")
    assert refused.status == 1 and "Pass --source" in refused.err
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (1200, 1100)).save(tmp_path / "photos/large.jpg")
    done = tvprep("compile", f"{tmp_path}/large.py:crop", "--no-portable", "--source", tmp_path / "photos", "--json")
    assert any(Path(json.loads(done.out)["folder"]).glob("*.copy-*"))


def test_a_cache_that_cannot_be_written_is_an_error(tvprep, tmp_path, monkeypatch):
    write(tmp_path / "small.py", "from torchvision.transforms import v2\ncrop = v2.RandomCrop(8)\n")
    monkeypatch.setenv("TVPREP_CACHE_DIR", str(tmp_path / "small.py"))
    refused = tvprep("compile", f"{tmp_path}/small.py:crop")
    assert refused.status == 1 and "cannot be written" in refused.err


def test_the_source_may_be_any_with_its_options(tvprep, tmp_path):
    rows = "rows = iter([{'photo': numpy.zeros((1200, 1100, 3), 'uint8')}])"
    write(tmp_path / "own.py", f"import numpy, torchvision\ncrop = torchvision.transforms.v2.RandomCrop(1100)\n{rows}")
    source = "--source", f"{tmp_path}/own.py:rows", "--column", "photo"
    assert tvprep("compile", f"{tmp_path}/own.py:crop", "--no-portable", *source).status == 0
