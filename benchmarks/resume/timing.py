"""Saves and restores one library's iterator, in a process of its own, and prints the costs as JSON."""

import json
import statistics
import sys
import tempfile
from collections import deque
from itertools import islice
from pathlib import Path
from time import perf_counter

from benchmarks.resume.sides import BATCH, SIDES

PERCENTS, _RUNS = (1, 99), 3


def _costs(side, batches):
    """Takes `_RUNS` batches: each is compared with the first that a restore gives."""
    runs = []
    for _ in range(_RUNS):
        with tempfile.TemporaryDirectory() as name:
            began, saved = perf_counter(), Path(name)
            side.save(batches, saved)
            written = perf_counter()
            restored = side.restore(saved)
            first = next(restored)
            runs.append(
                (sum(p.stat().st_size for p in saved.iterdir()), written - began, perf_counter() - written)
            )
        del restored
        if side.checksum(first) != side.checksum(next(batches)):
            raise RuntimeError("the restored iterator gave another batch")
    medians = map(statistics.median, zip(*runs, strict=True))
    return dict(zip(("state_bytes", "save_seconds", "restore_seconds"), medians, strict=True))


def measure(side, rows):
    batches, done, costs = side.start(), 0, {}
    for percent in PERCENTS:
        target = rows * percent // 100 // BATCH
        deque(islice(batches, target - done), 0)
        costs[percent], done = _costs(side, batches), target + _RUNS
    return costs


if __name__ == "__main__":
    name, folder, rows, buffer = sys.argv[1:]
    print(json.dumps(measure(SIDES[name][0](Path(folder), json.loads(buffer)), int(rows))))
