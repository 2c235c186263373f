"""Ray nodes on this machine that share no disk, as the pods of a cluster do not.

Each has mount and process namespaces of its own. It sees the installed code and the kernel cache read-only, as it
would an image, and has an empty disk in the place of the driver's. This process is the head, and has no CPUs.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import ray

from preprocessors.ray_data import internals

_UNSHARE = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_UP = 'mount -o remount,bind,ro / && mount -t tmpfs disk "$0" && mount -t tmpfs shm /dev/shm && exec "$@"'
_NUMBER, _DOOMED = "TEST_NODE_NUMBER", "test/doomed"
_STORE_BYTES = 200 << 20
_QUICK_TO_MISS_A_NODE = {"health_check_period_ms": 200, "health_check_failure_threshold": 3}  # Ray adds to its copy.


def why_not(disk: Path) -> str | None:
    """Why no such node can be made here, if none can."""
    try:
        tried = subprocess.run([*_UNSHARE, "sh", "-c", _SET_UP, disk, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        return "there is no unshare"
    return tried.stderr if tried.returncode else None


def lose_this_node() -> None:
    """On a node. The first caller's node is killed, with all that it holds. Later callers go on."""
    if internals.agree(f"{_DOOMED}/first", caller := uuid.uuid4().hex) == caller:
        internals.post_number(_DOOMED, int(os.environ[_NUMBER]))
        time.sleep(600)


class Nodes:
    def __init__(self, disk: Path) -> None:
        self.disk, self.processes, self.closed = disk, list[subprocess.Popen](), threading.Event()

    @property
    def lost(self) -> int:
        return sum(process.poll() is not None for process in self.processes)

    def add(self, cpus: int) -> None:
        options = {"address": ray.get_runtime_context().gcs_address, "num-cpus": cpus}
        options |= {"object-store-memory": _STORE_BYTES, "min-worker-port": 0, "max-worker-port": 0}
        options["resources"] = '{"seat": 1}'  # for one training worker
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--dashboard-agent-listen-port=0"]
        start += [f"--{name}={value}" for name, value in options.items()]
        variables = {_NUMBER: str(len(self.processes) + 1), "TMPDIR": str(self.disk)}
        command = [*_UNSHARE, "sh", "-c", _SET_UP, self.disk, *start]
        self.processes.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL))

    def kill_the_doomed(self) -> None:
        while not self.closed.wait(0.2):
            if number := internals.posted_number(_DOOMED):
                self.processes[number - 1].kill()  # and with it its whole namespace
                return


@contextlib.contextmanager
def cluster(disk: Path, count: int, cpus: int) -> Iterator[Nodes]:
    """`disk` is the driver's. Its path must be short enough for Ray's sockets."""
    os.environ.update(RAY_TMPDIR=str(disk), RAY_USAGE_STATS_ENABLED="0", RAY_worker_niceness="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN", secrets.token_hex(32)))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    ray.init(
        "local",
        num_cpus=0,
        object_store_memory=_STORE_BYTES,
        include_dashboard=False,
        logging_level="ERROR",
        _system_config=dict(_QUICK_TO_MISS_A_NODE),
    )
    nodes = Nodes(disk)
    (killer := threading.Thread(target=nodes.kill_the_doomed)).start()
    try:
        for _ in range(count):
            nodes.add(cpus)
        while ray.cluster_resources().get("CPU", 0) < count * cpus:
            assert not nodes.lost, "A node did not start."
            time.sleep(0.2)
        yield nodes
    finally:
        nodes.closed.set()
        killer.join()
        for process in nodes.processes:
            process.kill()
            process.wait()
        ray.shutdown()
