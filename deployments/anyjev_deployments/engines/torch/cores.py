"""How many threads this process can really keep running."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the CPUs that it may run on, the physical cores, and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two threads on one core gain nothing, but a small virtual machine's count of cores is not reliable.
    physical = max(2, psutil.cpu_count(logical=False) or allowed)
    return max(1, min(allowed, physical, *_quotas(root)))


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs, of this process's control group and each above it. A container may see only the top one."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # No limit is a missing file, "max" or -1.
                quota, period = (int(word) for name in files for word in (mount / folder / name).read_text().split())
                if quota > 0:
                    yield quota // period
