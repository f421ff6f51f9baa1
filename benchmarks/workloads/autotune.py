"""AUTOTUNE beside settings made by hand, on functions that hold the GIL, release it, or sleep."""

import hashlib
import os
import time

import infeed
from benchmarks.workload import Workload

CORES = len(os.sched_getaffinity(0))
_PAGE = bytes(200_000)


def holds_the_gil(x):
    total = int(x)
    for step in range(2000):
        total = (total * 31 + step) % 1_000_003
    return total


def releases_the_gil(x):
    return x + hashlib.sha256(_PAGE).digest()[0]


def sleeps(x):
    time.sleep(0.02)
    return x


def _side(function, rows, parallelism, executor):
    def build(_folder):
        dataset = infeed.Dataset.range(rows).map(function, parallelism, executor=executor).batch(64)
        return lambda: dataset

    return build


def _workload(name, function, rows, settings, executor=None):
    by_hand = {f"by hand: {count} {kind}": _side(function, rows, count, kind) for count, kind in settings}
    return Workload(
        name=f"autotune-{name}",
        data="none",
        make=lambda folder, rng: None,
        sides={"infeed": _side(function, rows, infeed.AUTOTUNE, executor), **by_hand},
        rows=len,
        checksum=lambda batch: batch.sum(),
        against=("by hand",),
        required=0.9,
        suite="variants",
    )


_PROCESSES = [(CORES, "processes"), (2 * CORES, "processes")]
_ON_CORES = [(CORES, "threads"), *_PROCESSES]
# Where threads help, AUTOTUNE is told that they are safe, as the settings made by hand assume.
WORKLOADS = [
    _workload("cpu", holds_the_gil, 3000 * CORES, _ON_CORES),
    _workload("native", releases_the_gil, 3000 * CORES, _ON_CORES, "threads"),
    _workload("sleep", sleeps, 8000, [(count, "threads") for count in (128, 256, 512)], "threads"),
]
