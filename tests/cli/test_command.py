import importlib.metadata
import sys

import pytest

from tests.cli.support import command, write

RECIPE = "from torchvision.transforms import v2\ntrain = v2.CenterCrop({})\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with the path and the modules put back afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("_tvprep_")]:
        del sys.modules[name]


def test_version(tvprep):
    result = tvprep("--version")
    assert (result.status, result.out) == (0, f"tvprep {importlib.metadata.version('tvprep')}\n")


def test_a_namesake_on_pythonpath_is_the_users_transform(tmp_path):
    write(tmp_path / "library/preprocessors.py", "from preprocessors import Augment\n" + RECIPE.format(17))
    run = command("explain", "preprocessors:train", cwd=tmp_path, path=tmp_path / "library")
    assert run.returncode == 0, run.stderr
    assert "CenterCrop(size=(17, 17))" in run.stdout


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("preprocessors:train", {"preprocessors.py": RECIPE}),
        ("preprocessors.py:train", {"preprocessors.py": RECIPE}),
        ("preprocessors:train", {"preprocessors/__init__.py": "from .a import train", "preprocessors/a.py": RECIPE}),
        ("preprocessors.pipeline:train", {"preprocessors/__init__.py": "", "preprocessors/pipeline.py": RECIPE}),
    ],
)
def test_a_namesake_in_the_working_folder_is_the_users_transform(tvprep, project, name, files):
    for file, text in files.items():
        write(project / file, text.format(19))
    result = tvprep("explain", name)
    assert result.status == 0 and "CenterCrop(size=(19, 19))" in result.out


def test_a_recipe_that_imports_a_namesake_is_told_why_it_cannot(tvprep, project):
    write(project / "preprocessors.py", RECIPE.format(19))
    write(project / "recipes.py", "from preprocessors import train")
    result = tvprep("explain", "recipes.py:train")
    assert result.status == 1 and f"to import {project / 'preprocessors.py'}, rename it" in result.err
