"""What this process may use of the machine."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores(cgroups: Path = _CGROUPS, neighbours: int = 1, membership: Path = _MEMBERSHIP) -> int:
    """This process's share of what the job may use, among `neighbours` processes, within its own affinity mask.

    The mask is not what is divided, since a launcher may have given each rank its own.
    """
    own = set(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    shared = [max(len(own), os.cpu_count() or 1)]
    for folder in _groups("cpuset", cgroups, membership):
        for (text,) in _read(folder, ["cpuset.cpus.effective"], ["cpuset.effective_cpus"]):
            shared += [len(cores)] if (cores := _core_list(text)) >= own else []
    for folder in _groups("cpu", cgroups, membership):
        for quota, period in _read(folder, ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            shared += [math.ceil(int(quota) / int(period))] if quota.isdigit() else []  # or else "max" or -1
    return max(1, min(len(own), min(shared) // neighbours))


def memory_bytes(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's, or a container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _groups("memory", cgroups, membership):
        limits += [int(text) for (text,) in _read(folder, ["memory.max"], ["memory.limit_in_bytes"]) if text.isdigit()]
    return min(limits)


def _groups(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """This process's control group and all above it, since a pod's limit is on the parent of its containers."""
    own = {"": "/", controller: "/"}  # in version 2, and in version 1
    with contextlib.suppress(OSError, ValueError):
        for _, names, path in (line.split(":", 2) for line in membership.read_text().splitlines()):
            own |= {name: path for name in names.split(",") if name in own}
    for name, path in own.items():
        inner = Path(path.lstrip("/"))
        yield from (cgroups / name / each for each in (inner, *inner.parents))


def _read(folder: Path, *versions: list[str]) -> Iterator[list[str]]:
    """The words in the files of each version that has them."""
    for names in versions:
        with contextlib.suppress(OSError):
            if words := " ".join((folder / name).read_text() for name in names).split():
                yield words


def _core_list(text: str) -> set[int]:
    """Of text such as "0-3,8"."""
    spans = (list(map(int, span.split("-"))) for span in text.split(","))
    return {core for span in spans for core in range(span[0], span[-1] + 1)}
