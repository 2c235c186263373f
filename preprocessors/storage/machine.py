"""What this process may use of the machine."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that the affinity mask and a container's CPU quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups v2, then v1
        with contextlib.suppress(OSError, ValueError):  # no quota is "max" in the first, and -1 in the second
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
