"""A private interface of Ray's that moves takes only its own feature with it."""

import ast
import sys
from pathlib import Path

import pytest
import ray
from ray.experimental import internal_kv
from torchvision.transforms import v2

import preprocessors
from preprocessors import TorchVisionPreprocessor
from preprocessors.ray_data import internals
from tests.pictures import noise


def test_importing_tvprep_needs_nothing_private():
    modules = [ast.parse(path.read_text()) for path in Path(internals.__file__).parent.glob("*.py")]
    imports = [node for module in modules for node in module.body if isinstance(node, ast.ImportFrom)]
    assert {node.module for node in imports if node.module.startswith("ray")} <= {"ray.data", "ray.data.preprocessor"}


def test_a_moved_module_fails_its_own_feature_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.data.preprocessors.version_support", None)

    class Own(TorchVisionPreprocessor):
        pass

    preprocessor = Own(["image"], v2.CenterCrop(4))
    assert preprocessor.transform_batch({"image": noise(8, 8)[None]})["image"].size == 48
    with pytest.raises(ImportError, match=f"Serialising a preprocessor .* Ray {ray.__version__} .*version_support"):
        preprocessor.serialize()


def test_so_does_a_renamed_attribute(monkeypatch):
    monkeypatch.delattr(internal_kv, "_internal_kv_get")
    with pytest.raises(ImportError, match=r"Sharing a value .*_internal_kv_get"):
        internals.posted_number("key")


def test_an_error_that_is_not_rays_stays_as_it_is():
    with pytest.raises(AttributeError, match="_logical_plan"):
        internals.datasources("no dataset")


@pytest.mark.parametrize(("missing", "message"), [("ray", "Install tvprep with"), ("ray.train", "not have.*ray.train")])
def test_only_a_missing_ray_is_to_be_installed(monkeypatch, missing, message):
    monkeypatch.delitem(sys.modules, "preprocessors.ray_train.trainer", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=message):
        preprocessors.__getattr__("TorchTrainer")
