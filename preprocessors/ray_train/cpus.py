"""Keep the workers from holding every CPU that Ray Data's tasks could run on."""

import logging
from dataclasses import replace
from typing import Any

import ray
from ray.train import ScalingConfig

from preprocessors.ray_data import internals

_log = logging.getLogger("tvprep")


def leaving_cpus(scaling: Any) -> ScalingConfig:
    """Ray would wait for a free CPU for ever. Workers that did not ask for CPUs reserve none, where that is so."""
    total, each, workers = ray.cluster_resources().get("CPU", 0), scaling.num_cpus_per_worker, scaling.num_workers
    least, most = workers if isinstance(workers, tuple) else (workers, workers)
    if not each or not least * each <= total < most * each + 1:
        return scaling  # there is room, or else the job needs an autoscaler anyway
    asked, fitting = scaling.resources_per_worker or {}, min(most, int(total / each))
    if ("CPU" in asked or fitting < most) and internals.may_add("CPU"):
        _log.warning("The workers hold all %g CPUs. Ray Data will wait until the autoscaler adds more.", total)
        return scaling
    if "CPU" in asked:
        raise ValueError(
            f"{fitting} workers with CPU={each:g} each leave Ray Data none of the cluster's {total:g} CPUs, "
            "so no batch would ever come. Ask for fewer in resources_per_worker, or leave CPU out of it."
        )
    # A worker must reserve something. Nothing else keeps these apart now, or limits their number.
    return replace(
        scaling,
        num_workers=workers if fitting == most else (least, fitting),
        resources_per_worker={"memory": 1, **asked, "CPU": 0},
        placement_strategy="SPREAD" if scaling.placement_strategy == "PACK" else scaling.placement_strategy,
    )
