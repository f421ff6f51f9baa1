"""Measures one side of one workload, in a process of its own, and prints the result as JSON."""

import json
import sys
import time
from pathlib import Path

import psutil

from benchmarks.workload import Workload, all_workloads

_LEAST_EPOCHS, _MOST_EPOCHS = 3, 200


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:4]) for process in _family())


def peak_bytes() -> int:
    """This process's peak, and what its workers hold of their own now."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 + sum(child.memory_full_info().uss for child in _family()[1:])


def measure(workload: Workload, side: str, folder: Path, seconds: float) -> dict:
    epoch = workload.sides[side](folder)
    rows = checksum = 0
    for batch in epoch():
        rows += workload.rows(batch)
        checksum += int(workload.checksum(batch))
    rates, cpu, deadline = [], _cpu_seconds(), time.perf_counter() + seconds
    while len(rates) < _LEAST_EPOCHS or (time.perf_counter() < deadline and len(rates) < _MOST_EPOCHS):
        start = time.perf_counter()
        count = sum(map(workload.rows, epoch()))
        rates.append(count / (time.perf_counter() - start))
    cpu = (_cpu_seconds() - cpu) / len(rates)
    return {"rows": rows, "checksum": checksum, "rates": rates, "cpu_seconds": cpu, "peak_bytes": peak_bytes()}


def main(workloads: dict[str, Workload]) -> None:
    print(json.dumps(measure(workloads[sys.argv[1]], sys.argv[2], Path(sys.argv[3]), float(sys.argv[4]))))


if __name__ == "__main__":
    main(all_workloads())
