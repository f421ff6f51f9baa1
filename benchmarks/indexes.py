"""What a global shuffle costs besides warm epochs: the index, a cold page cache, and memory as the data grows.

Run as a module, this file measures one of these in a process of its own.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runner import data_folder, run_module
from benchmarks.side import peak_bytes
from benchmarks.workloads import shuffle

_RUNS = 3


def _evict(folder):
    """Drop the folder's files, and no others, from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _build(folder):
    records = shuffle.infeed_records(folder)
    data_bytes = sum(path.stat().st_size for path in folder.glob("*.tfrecord"))
    # This loads the kernels, and puts the files in the page cache.
    sum(map(len, records.batch(4096)))
    shutil.rmtree(folder / "indexes", ignore_errors=True)
    start = time.perf_counter()
    rows = len(records.indexed())
    seconds = time.perf_counter() - start
    index_bytes = sum(path.stat().st_size for path in (folder / "indexes").iterdir())
    return {"rate": rows / seconds, "byte_rate": data_bytes / seconds, "row_bytes": index_bytes / rows}


def _epoch(folder, is_cold):
    dataset = shuffle.infeed_dataset(folder)
    sum(map(len, dataset.take(1)))
    if is_cold:
        _evict(folder)
    start = time.perf_counter()
    rows = sum(map(len, dataset))
    return {"rows": rows, "rate": rows / (time.perf_counter() - start), "peak_bytes": peak_bytes()}


def _median(what, folder):
    runs = [run_module("indexes", what, folder) for _ in range(_RUNS)]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def measure(root, seed):
    folder = data_folder(shuffle.SHUFFLE, root, seed)
    result = {what: _median(what, folder) for what in ("build", "warm", "cold")}
    with tempfile.TemporaryDirectory(dir=root) as larger:
        for path in folder.glob("*.tfrecord"):
            Path(larger, path.name).write_bytes(10 * path.read_bytes())
        return result | {f"{what} x10": _median(what, larger) for what in ("warm", "cold")}


if __name__ == "__main__":
    what, where = sys.argv[1], Path(sys.argv[2])
    print(json.dumps(_build(where) if what == "build" else _epoch(where, what == "cold")))
