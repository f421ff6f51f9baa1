"""How many cores and how much memory this process may count on."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LARGEST_RAM_BUDGET = 2 << 30
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in some control files, for this process's cgroup and for each of its ancestors.

    In version 1 each controller has a tree of its own. The one tree of version 2 has no controller's name.
    """
    found = []
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents) if controller in controllers.split(",") else ():
                with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                    texts = [(_CGROUPS / controller / folder / name).read_text() for name in names]
                    found.append([int(word) for text in texts for word in text.split()])
    return found


@functools.cache
def _container_cores() -> float:
    limits = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((quota / period for quota, period in limits if quota > 0), default=math.inf)


@functools.cache
def _memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 << 30
    limits = _limits("", "memory.max") + _limits("", "memory.high") + _limits("memory", "memory.limit_in_bytes")
    return min([physical, *(limit for (limit,) in limits)])


def _number(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0


def rank_count(variables: tuple[str, ...]) -> int:
    """The number of ranks in the first of a launcher's variables that is set, or 1."""
    return next(filter(None, map(_number, variables)), 1)


def _slurm_tasks() -> int:
    """The tasks that `srun` has started on this node. A batch script alone has none of these variables."""
    # As in "2(x3),1": two tasks on each of three nodes, then one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts, node = (
        [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))],
        _number("SLURM_NODEID"),
    )
    return counts[node] if node < len(counts) else 1


def _ranks_on_host() -> int:
    return max(rank_count(_LOCAL_RANK_COUNTS), _slurm_tasks())


def _allowed_cores(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):  # Not Linux, or the process has gone.
        return os.cpu_count() or 1


def _cores_of_all_ranks() -> int:
    """The cores that this host's ranks have between them, whether or not each is bound to a part of those."""
    if _slurm_tasks() > 1:
        return _number("SLURM_CPUS_ON_NODE") or _allowed_cores(1)
    # torchrun is its ranks' parent. The parent of a rank of mpirun's may be a script that is bound as it is.
    return _allowed_cores(1 if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ else os.getppid())


def default_cpu_budget() -> int:
    """This rank's share of the cores that its affinity and its container allow."""
    own, ranks = _allowed_cores(0), _ranks_on_host()
    shared = own if ranks == 1 else max(own, _cores_of_all_ranks())
    return max(1, math.ceil(min(own, shared / ranks, _container_cores() / ranks)))


def default_ram_budget() -> int:
    """The bytes that an iterator's buffers may hold, unless `Options` says otherwise."""
    return min(_memory() // 4 // _ranks_on_host(), _LARGEST_RAM_BUDGET)
