"""The benchmark's pages are those of its saved results, and its turns count what they should."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import chart, page
from benchmarks.matrix import CELLS
from tests.pictures import class_folder


def test_the_pages_are_current():
    results = json.loads(page.RESULTS.read_text())
    assert sorted(results["cells"]) == sorted(cell.name for cell in CELLS)
    for path, text in page.files(results).items():
        assert path.read_text() == text, "Run python -m benchmarks"


def test_a_row_has_the_best_peer_and_names_a_missing_one():
    result = {"ours": [600, 900, 800], "peers": {"slow": [50, 50, 900], "fast": [200, 200, 200]}, "missing": ["gone"]}
    assert page.row(CELLS[0], result).endswith("| 800 | fast (without gone) | **4.0×** 3.0-4.5 |")
    assert page.row(CELLS[0], result | {"peers": {}}).endswith("| 800 | none (without gone) |  |")


def test_a_part_replaces_only_its_own_cells(tmp_path):
    class_folder(tmp_path / "photos")
    (saved := tmp_path / "results.json").write_text(json.dumps({"cells": {"other": {}}, "figures": {}}))
    options = ["--only", "TensorDataset.*none", "--rounds", "2", "--seconds", "0", "--results", saved]
    subprocess.run([sys.executable, "-m", "benchmarks", tmp_path / "photos", *options], cwd=page.ROOT, check=True)
    cells = json.loads(saved.read_text())["cells"]
    assert cells.pop("other") == {}
    (cell,) = cells.values()
    assert len(cell["ours"]) == len(cell["peers"]["DataLoader"]) == 2


def test_bars_are_to_scale_and_labels_stay_text():
    svg = ElementTree.fromstring(chart.draw([("`a` & <b>", "c", 4.0), ("d", "c", 0.5)]))
    long, short = (float(bar.get("width")) for bar in svg.iterfind("*[@class='bar']"))
    assert short == pytest.approx(long / 8, abs=0.5)
    texts = ["".join(text.itertext()) for text in svg.iterfind("{*}text")]
    assert texts[:4] == ["a & <b> vs c", "4.0×", "d vs c", "0.5×"]
    with pytest.raises(ValueError, match="do not fit"):
        chart.draw([("b" * 90, "c", 1.0)])
