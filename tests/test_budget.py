"""The default budgets under launchers and containers, on a made-up host with 128 cores and 1 TiB."""

import os

import pytest

from infeed.runtime import budget

GIB = 1 << 30
TORCHRUN = {"LOCAL_WORLD_SIZE": 4}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": 8, "SLURM_NODEID": 0, "SLURM_CPUS_ON_NODE": 64}
UNEVEN = SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1,4"}


@pytest.fixture
def host(monkeypatch, tmp_path):
    def set_up(variables=(), own=128, parent=128, groups="0::/", files=()):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in dict(variables).items()})
        masks = {0: own, 1: 128, 99: parent}
        monkeypatch.setattr(os, "getppid", lambda: 99)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(masks[pid])), raising=False)
        monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
        for name, text in {"own": groups, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(budget, "_CGROUPS", tmp_path)
        monkeypatch.setattr(budget, "_OWN_CGROUPS", tmp_path / "own")
        for name in ("_container_cores", "_memory"):
            monkeypatch.setattr(budget, name, getattr(budget, name).__wrapped__)
        try:
            return budget.default_cpu_budget(), budget.default_ram_budget()
        finally:
            monkeypatch.undo()

    return set_up


@pytest.mark.parametrize(
    ("variables", "own", "parent", "cores"),
    [
        pytest.param({}, 32, 128, 32, id="alone"),
        pytest.param(TORCHRUN, 128, 128, 32, id="torchrun"),
        pytest.param(TORCHRUN, 32, 32, 8, id="torchrun on a part of the host"),
        pytest.param(TORCHRUN, 8, 128, 8, id="torchrun, each rank bound"),
        pytest.param(TORCHRUN, 64, 128, 32, id="torchrun, two ranks bound to each socket"),
        pytest.param(SRUN, 64, 128, 8, id="srun, unbound"),
        pytest.param(SRUN, 8, 8, 8, id="srun, bound, through a script"),
        pytest.param(UNEVEN | {"SLURM_NODEID": 2}, 64, 64, 32, id="srun, third node"),
        pytest.param(UNEVEN | {"SLURM_NODEID": 4}, 64, 64, 16, id="srun, fifth node"),
        pytest.param({"SLURM_NTASKS_PER_NODE": 16, "SLURM_CPUS_ON_NODE": 16}, 16, 16, 16, id="a batch script"),
        pytest.param(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"} | TORCHRUN, 64, 64, 16, id="srun torchrun"),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 16, 16, 16, id="mpirun, bound, through a script"),
    ],
)
def test_ranks_divide_the_cores_that_they_share(host, variables, own, parent, cores):
    assert host(variables, own, parent)[0] == cores


def test_a_quota_is_divided_apart_from_the_mask(host):
    assert host({"LOCAL_WORLD_SIZE": 8}, own=8, files={"cpu.max": "6400000 100000"})[0] == 8
    assert host({"LOCAL_WORLD_SIZE": 8}, own=8, files={"cpu.max": "1600000 100000"})[0] == 2


def test_nested_limits_of_version_1(host):
    files = {"memory/job/memory.limit_in_bytes": GIB, "memory/job/step/memory.limit_in_bytes": 2**63 - 4096}
    for group, quota, period in [("", -1, 100000), ("a", 200000, 50000), ("a/b", 800000, 100000)]:
        files |= {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": period}
    assert host(groups="4:memory:/job/step\n2:cpu,cpuacct:/a/b\n0::/", files=files) == (4, GIB // 4)


def test_a_container_that_sees_only_its_own_group_of_version_1(host):
    assert host(groups="4:memory:/docker/id", files={"memory/memory.limit_in_bytes": GIB}) == (128, GIB // 4)


def test_nested_limits_of_version_2(host):
    files = {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}
    files |= {"a/memory.max": 4 * GIB, "a/b/memory.max": "max", "a/b/memory.high": 2 * GIB}
    assert host(SRUN | {"SLURM_STEP_TASKS_PER_NODE": 2}, groups="0::/a/b", files=files) == (2, GIB // 4)
