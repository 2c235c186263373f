import os
import re
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.update(RAY_worker_niceness="0")  # or the other test process starves Ray's workers
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its latest version
os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")  # before Ray's workers start
torch.set_num_threads(1)  # on tiny images, more threads only wait for each other

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The quick tier: something of every layer, from files that start no process and compile few kernels.
QUICK = {
    "codecs": "decode regions",
    "loader": "mixing_and_views orders state stats",
    "manual": "links reference",
    "pipeline": "draws pixels user_code views",
    "ray_data": "batches mixing_and_views",
    "released": "stored",
    "sources": "beton coco csv datasets folders",
    "storage": "format packing reading targets",
    "targets": "alignment extending normalized replay samples",
    "tensor_extension": "columns",
    "transforms": "coverage geometry mixing",
}


def pytest_configure():
    """Not on import: Ray's actors import this module too, off their main thread."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs begin by ignoring it.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `-n`, one process runs everything that starts Ray, and the others take the rest a file at a time."""
    for item in items:
        folder, file = item.path.parent.name, item.path.stem.removeprefix("test_")
        needs_cluster = "ray_cluster" in item.fixturenames
        if file in QUICK.get(folder, "").split() and not needs_cluster:
            item.add_marker(pytest.mark.quick)
        if folder == "gpu" or "cuda" in re.split(r"[][ -]", item.name):  # others say so themselves
            item.add_marker(pytest.mark.gpu)
        if config.pluginmanager.hasplugin("xdist"):
            starts_ray = needs_cluster or folder in ("ray_train", "manual") or file == "demo"
            item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else item.nodeid.partition("::")[0]))


@pytest.fixture(scope="session")
def ray_cluster():
    """A local Ray with two CPUs and one logical GPU."""
    import ray

    ray.init(address="local", num_cpus=2, num_gpus=1, include_dashboard=False, logging_level="ERROR")
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield ray
    ray.shutdown()
