"""What a Dataset costs in memory: the objects that it refers to, and the modules that its tasks load."""

import gc
import os
import subprocess
import sys

import pytest
import ray
from ray.data import Dataset

from preprocessors import Loader, read_image_folder
from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import SourceDatasource
from preprocessors.sources import open_source
from tests.pictures import class_folder

pytestmark = pytest.mark.usefixtures("ray_cluster")
PERIOD = "RAY_free_objects_period_milliseconds"


def held():
    return set(ray._private.worker.global_worker.core_worker.get_all_reference_counts())


def test_a_loader_pins_no_list_of_files(tmp_path):
    dataset = ray.data.read_binary_files(str(class_folder(tmp_path, 3)), override_num_blocks=1)
    listing = internals.datasources(dataset)[0]._paths_ref.hex().encode()
    loader = Loader(dataset, batch_size=3, columns=["bytes"], shuffle=True)
    assert listing in held()
    del dataset, loader
    gc.collect()
    assert listing not in held()


@pytest.mark.parametrize("read", [read_image_folder, lambda path: SourceDatasource(open_source(path)).to_dataset()])
def test_a_lineage_refers_to_no_object_of_this_cluster(tmp_path, read):
    dataset = read(class_folder(tmp_path, 3))
    assert len(dataset.take_all()) == 3
    lineage = dataset.serialize_lineage()
    assert b"_object_ref_deserializer" in ray.cloudpickle.dumps(ray.put(0))
    assert b"_object_ref_deserializer" not in lineage
    assert len(Dataset.deserialize_lineage(lineage).take_all()) == 3


def test_tasks_that_only_move_paths_load_no_torch_and_ray_is_told_to_free_blocks_soon():
    modules = "ray_data.streams.order", "ray_data.streams.identities", "ray_data.mounts", "ray_train.ledger"
    shown = f"print(os.environ[{PERIOD!r}], *sys.modules)"
    code = "; ".join([*(f"import preprocessors.{name}" for name in modules), "import os, sys", shown])
    others = {name: value for name, value in os.environ.items() if name != PERIOD}
    period, *loaded = subprocess.check_output([sys.executable, "-c", code], env=others, text=True).split()
    assert period == "50" and "preprocessors.loader.streams.seen" in loaded and "torch" not in loaded
