import re

import numpy as np
import PIL.Image

from preprocessors.cli import sampling
from tests.cli.support import command, write
from tests.pictures import class_folder, distinct, encoded, noise


def tiles(path):
    sheet = np.asarray(PIL.Image.open(path))[4:, 4:]
    return sheet.reshape(-1, 228, 8, 228, 3).swapaxes(1, 2).reshape(-1, 228, 228, 3)[:, :224, :224]


def test_without_a_folder_it_draws_pictures_and_starts_ray_even_among_namesakes(tmp_path):
    for folder in tmp_path, tmp_path / "library":
        write(folder / "preprocessors.py", "raise RuntimeError('The demo imported a module of the user.')")
    run = command("demo", "--rows", "32", cwd=tmp_path, path="library")
    assert run.returncode == 0, run.stderr
    assert "1. fused: decode the region needed" in run.stdout and "as written" not in run.stdout
    assert re.search(r"tvprep +[\d,]+ images/s\nRay's own class +[\d,]+ images/s", run.stdout)
    assert "INFO" not in run.stdout + run.stderr
    assert distinct(tiles(tmp_path / "tvprep-demo.png")) == 32


def test_both_sides_get_the_webp_and_neither_the_bad_file(tvprep, ray_cluster, tmp_path):
    (tmp_path / "red.webp").write_bytes(encoded(np.full((30, 40, 3), (200, 10, 30), np.uint8), "WEBP", lossless=True))
    (tmp_path / "blue.png").write_bytes(encoded(np.full((50, 20, 3), (0, 90, 255), np.uint8)))
    (tmp_path / "[cut].jpg").write_bytes(encoded(noise(80, 80), "JPEG")[:2000])
    result = tvprep("demo", tmp_path, "--rows", 8, "--sheet", tmp_path / "sheet.png")
    assert result.status == 0 and "over 8 rows from 2 files" in result.out
    assert f"Files left out of both sides: 1. The first: {tmp_path}/[cut].jpg" in result.err
    assert "timed as PNG on both sides: 1." in result.err
    colours = np.unique(tiles(tmp_path / "sheet.png").reshape(-1, 3), axis=0)
    assert colours.tolist() == [[0, 90, 255], [200, 10, 30]]


def test_a_folder_of_bad_files_is_one_line(tvprep, tmp_path):
    (tmp_path / "empty.jpg").touch()
    result = tvprep("demo", tmp_path)
    (line,) = result.err.splitlines()
    assert result.status == 1 and "No image" in line and "empty.jpg" in line


def test_large_photos_make_a_shorter_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_PIXELS", 24 * 32 * 5)
    sample = sampling.lay_out(class_folder(tmp_path / "photos", count=1), tmp_path / "sample", rows=100)
    assert (sample.rows, sample.files) == (5, 1)
    assert len(list((tmp_path / "sample").iterdir())) == 5
