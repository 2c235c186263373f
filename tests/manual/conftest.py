import pytest

from tests.manual import files


@pytest.fixture
def readers_folder(ray_cluster, tmp_path, monkeypatch):
    """The working folder."""
    files.draw(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results"))
    return tmp_path


@pytest.fixture
def offline_datasets(readers_folder, monkeypatch):
    """For a program that imports Hugging Face's library."""
    config = pytest.importorskip("datasets").config
    monkeypatch.setattr(config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", readers_folder / "cache")
