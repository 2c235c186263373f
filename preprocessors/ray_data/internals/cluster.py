"""The cluster's shared values, and its autoscaler."""

import json
import os

import ray
import ray.cloudpickle

from preprocessors.ray_data.internals.access import needed_for

# For a Ray that this program is yet to start. A node frees dead objects once a second, which for float images is
# gigabytes later, so each block would land on fresh pages. Their faults take a quarter of the time.
os.environ.setdefault("RAY_free_objects_period_milliseconds", "50")


@needed_for("Sharing a value within the cluster")
def agree(key: str, proposal: str) -> str:
    """The first proposal that any process of the cluster made for `key`."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, proposal, overwrite=False)
    return internal_kv._internal_kv_get(key).decode()


@needed_for("Sharing a value within the cluster")
def post_number(key: str, number: int | None) -> None:
    """For any process of the cluster to read. Asking an actor would make Ray start more workers. None removes it."""
    from ray.experimental import internal_kv

    if number is None:
        internal_kv._internal_kv_del(key)
    else:
        internal_kv._internal_kv_put(key, str(number))


@needed_for("Sharing a value within the cluster")
def posted_number(key: str) -> int:
    from ray.experimental import internal_kv

    return int(internal_kv._internal_kv_get(key) or 0)


@needed_for("Sharing a value within the cluster")
def posted_keys(prefix: str) -> list[str]:
    from ray.experimental import internal_kv

    return [key.decode() for key in internal_kv._internal_kv_list(prefix)]


def may_add_gpus() -> bool:
    return may_add("GPU")


@needed_for("Waiting for an autoscaler")
def may_add(resource: str) -> bool:
    """Whether an autoscaler might add a node with it. Ray's own do not publish their node types, so any might."""
    from ray._private import ray_constants, state
    from ray.experimental import internal_kv

    limits = state.state.get_max_resources_from_cluster_config()
    if limits is not None:
        return limits.get(resource, 0) > 0
    status = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    if kinds := status.get("autoscaler_report", {}).get("active_nodes"):
        # On a fixed cluster, KubeRay's too, the first autoscaler only watches, and makes up a type for each node.
        return any(not kind.startswith("node_") for kind in kinds)
    return any("ray.io/node-group" in node["Labels"] for node in ray.nodes())  # The second makes no such report.
