"""`explain`, `preview` and `bench`."""

import json
import sys

import numpy as np
import PIL.Image
import pytest

from preprocessors import Boxes, KeyPoints, Mask, pack

RECIPES = """
import torch
from torchvision.transforms import v2

print("noise")
_end = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.1])]
flip = v2.Compose([v2.RandomHorizontalFlip(1), *_end, v2.ToPureTensor()])
train = v2.Compose([v2.RandomResizedCrop(16), lambda image: image, v2.ColorJitter(0.3), *_end])
views = {"flip": flip, "train": train}
broken = v2.Compose([lambda image: {}[0]])
unscaled = v2.Normalize([0], [1])
size = 3
make = lambda: flip
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "my_recipes", raising=False)
    for name in "my_recipes", "preprocessors":
        (tmp_path / f"{name}.py").write_text(RECIPES)
    (tmp_path / "crashes.py").write_text("1 / 0")
    (tmp_path / "photos").mkdir()
    picture = np.zeros((112, 224, 3), np.uint8)
    picture[:, :112] = 200, 100, 0
    for number in range(3):
        PIL.Image.fromarray(picture).save(tmp_path / "photos" / f"{number}.png")


@pytest.fixture
def annotated(tmp_path):
    mask = np.zeros((112, 224), np.uint8)
    mask[80:, 160:] = 1
    row = {"boxes": np.array([[130.0, 10, 200, 60]]), "labels": np.array([7]), "mask": mask}
    row |= {"image": (tmp_path / "photos/0.png").read_bytes(), "joints": np.array([[140.0, 90, 2], [120, 90, 0]])}
    pack([row] * 2, "annotated", targets={"boxes": Boxes("XYXY"), "mask": Mask(), "joints": KeyPoints()})
    return "annotated"


def cell(path, row, column):
    return np.array(PIL.Image.open(path))[4 + 228 * row + 56 :][:112, 4 + 228 * column :][:, :224]


@pytest.mark.parametrize("module", ["my_recipes", "my_recipes.py", "preprocessors"])
def test_explain(tvprep, module):
    result = tvprep("explain", f"{module}:train", "--json")
    assert result.status == 0 and "as written: <lambda>" in "\n".join(json.loads(result.out)["plan"])
    *plan, timed = tvprep("explain", f"{module}:train").out.splitlines()
    assert plan == json.loads(result.out)["plan"][:-1] and " ms." in timed


def test_preview_shows_the_results_in_their_own_colours(tvprep):
    result = tvprep("preview", "my_recipes:views", "photos", "--draws", 2, "--json")
    assert json.loads(result.out) == {"sheet": "tvprep-preview.png", "rows": [0, 1, 2]}
    assert PIL.Image.open("tvprep-preview.png").size == (5 * 228 + 4, 3 * 228 + 4)
    original = np.array(PIL.Image.open("photos/2.png"))
    assert np.array_equal(cell("tvprep-preview.png", 2, 0), original)
    assert np.array_equal(cell("tvprep-preview.png", 2, 1), original[:, ::-1])


def test_preview_draws_targets_where_they_went(tvprep, annotated):
    assert tvprep("preview", "my_recipes:flip", annotated, "--sheet", "out.png").status == 0
    for drawn in cell("out.png", 0, 0), cell("out.png", 0, 1)[:, ::-1]:
        lit = drawn.any(axis=2)
        assert lit[10, 135:195].all() and lit[85:, 165:].all() and lit[90, 140]
        assert not lit[90, 120] and not lit[40, 135:195].any()


@pytest.mark.parametrize(("recipe", "source"), [("train", "photos"), ("views", "photos"), ("flip", "annotated")])
def test_bench(tvprep, annotated, recipe, source):
    result = tvprep("bench", f"my_recipes:{recipe}", source, "--rows", 8, "--seconds", 0, "--threads", 1, "--json")
    facts = json.loads(result.out)
    rates, shares = facts["images_per_second"], facts["stage_shares"]
    assert facts["rows"] == 8 and facts["speedup"] == rates["tvprep"] / rates["dataloader"]
    assert facts["largest_difference"] <= 1.01 and sum(shares.values()) == pytest.approx(1)
    assert (shares["user code"] > 0, shares["targets"] > 0) == (recipe != "flip", source == "annotated")
    assert [step["milliseconds"] > 0 for step in facts["steps_as_written"]] == [True] * (recipe != "flip")


def test_bench_reports_pixels_that_differ(tvprep, monkeypatch):
    monkeypatch.setattr("preprocessors.ops.geometry.Flip.reference", lambda self, image, params: image)
    result = tvprep("bench", "my_recipes:flip", "photos", "--rows", 3, "--seconds", 0, "--threads", 1)
    assert "200.00 of 255 levels" in result.out and "× the DataLoader's" in result.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain my_recipes", "module:attribute"),
        ("explain missing:train", "No module named 'missing'. Run this in the folder that holds it"),
        ("explain crashes:train", "ZeroDivisionError"),
        ("explain my_recipes:trian", "Its transforms are: flip, train, views"),
        ("explain my_recipes:size", "not a transform"),
        ("explain my_recipes:unscaled", "needs floats"),
        ("preview my_recipes:flip missing", "does not exist"),
        ("preview my_recipes:broken photos", "raised in the step <lambda>"),
        ("bench my_recipes:broken photos", "KeyError"),
        ("bench my_recipes:flip photos --device banana", "banana"),
    ],
)
def test_a_mistake_is_one_line(tvprep, arguments, words):
    result = tvprep(*arguments.split())
    (line,) = result.err.removeprefix("noise\n").splitlines()
    assert (result.status, result.out) == (1, "") and words in line


def test_bench_does_not_blame_tvprep_for_pillows_clipping_of_16_bits(tvprep, tmp_path):
    (tmp_path / "deep").mkdir()
    PIL.Image.fromarray(np.full((8, 8), 1000, np.uint16)).save(tmp_path / "deep/0.png")
    result = tvprep("bench", "my_recipes:flip", "deep", "--seconds", "0", "--rows", "2", "--threads", "1", "--json")
    assert json.loads(result.out)["largest_difference"] <= 1


def test_bench_gives_user_code_the_same_image_on_both_sides(tvprep, tmp_path):
    (tmp_path / "by_pillow.py").write_text(
        "import numpy, torch\nturn = lambda image: torch.tensor(numpy.array(image.rotate(180))).permute(2, 0, 1)"
    )
    result = tvprep("bench", "by_pillow.py:turn", "photos", "--seconds", 0, "--rows", 2, "--threads", 1, "--json")
    assert result.status == 0 and json.loads(result.out)["largest_difference"] == 0


def test_a_function_without_parameters_gives_the_transform(tvprep):
    made, named = tvprep("explain", "my_recipes:make"), tvprep("explain", "my_recipes:flip")
    assert made.status == 0 and made.out == named.out


def test_a_warning_names_flags_and_not_keywords(tvprep):
    result = tvprep("pack", "photos", "small.packed", "--max-side", 50)
    assert result.status == 0 and "with --quality 90. For small images, --raw is" in result.err
