"""How many cores and how much memory this process may count on."""

import contextlib
import functools
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_LARGEST_RAM_BUDGET = 2 << 30
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def _limits(name: str) -> list[list[int]]:
    """The numbers in a control file of this process's cgroup and of its ancestors."""
    folders, found = [_CGROUPS], []
    try:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            folders += [_CGROUPS / folder for folder in (own, *own.parents)]
    except OSError:
        return []
    for folder in set(folders):
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            found.append([int(word) for word in (folder / name).read_text().split()])
    return found


@functools.cache
def _container_cores() -> float:
    quotas = [quota / period for quota, period in _limits("cpu.max")]
    version_1 = zip(_limits("cpu/cpu.cfs_quota_us"), _limits("cpu/cpu.cfs_period_us"), strict=False)
    quotas += [quota / period for (quota,), (period,) in version_1 if quota > 0]
    return min(quotas, default=math.inf)


@functools.cache
def _memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 << 30
    limits = _limits("memory.max") + _limits("memory/memory.limit_in_bytes")
    return min([physical, *(limit for (limit,) in limits)])


def rank_count(variables: tuple[str, ...] = _LOCAL_RANK_COUNTS) -> int:
    """The number of ranks in the first of a launcher's variables that is set: by default, on this host."""
    counts = (os.environ.get(name, "") for name in variables)
    return next((int(count) for count in counts if count.isdigit() and int(count)), 1)


def default_cpu_budget() -> int:
    """This rank's share of the cores that its affinity and its container allow."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = rank_count()
    # A launcher that pins each rank to its own share has divided the cores already.
    own = allowed if allowed * ranks <= machine and _container_cores() == math.inf else allowed / ranks
    return max(1, math.ceil(min(own, _container_cores() / ranks)))


def default_ram_budget() -> int:
    """The bytes that an iterator's buffers may hold, unless `Options` says otherwise."""
    return min(_memory() // 4 // rank_count(), _LARGEST_RAM_BUDGET)
