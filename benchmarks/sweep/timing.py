"""Times one library on some cases, in a process of its own, and prints the results as JSON."""

import gc
import importlib
import json
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.sweep.cases import CASES

_LEAST_BATCHES = 8


def _length(batch):
    if isinstance(batch, dict):
        return _length(next(iter(batch.values()))) if "__key__" not in batch else len(batch["__key__"])
    if isinstance(batch, tuple):
        return _length(batch[0])
    return len(batch) if hasattr(batch, "__len__") else batch.shape[0]


def timed_epoch(epoch, seconds, least_batches=_LEAST_BATCHES):
    """The rate, and the rows if the epoch ended in time. One that is cut off is timed from its first batch."""
    start, rows = perf_counter(), 0
    for number, batch in enumerate(epoch()):
        rows, now = rows + _length(batch), perf_counter()
        if not number:
            first, first_rows = now, rows
        elif number >= least_batches and now - first > seconds:
            return (rows - first_rows) / (now - first), None
    return rows / (perf_counter() - start), rows


def measure(epoch, case, seconds):
    _, rows = timed_epoch(epoch, float("inf") if case.fills_cache else seconds / 4, least_batches=1)
    rates, deadline = [], perf_counter() + seconds
    while perf_counter() < deadline:
        rate, counted = timed_epoch(epoch, seconds)
        rates.append(rate)
        rows = counted or rows
    return {"rate": statistics.median(rates), "rows": rows}


def sweep(module, sizes, root, seed, seconds):
    """`sizes` has the sizes to run, by case."""
    library, results = importlib.import_module(f"benchmarks.sweep.{module}"), {}
    gc.freeze()
    shared = {}
    for name in sizes:
        case = CASES[name]
        for size in sizes[name]:
            data = shared.setdefault(case.shape(size), case.data(size, root, seed))
            for side, epoch in library.sides(name, data):
                is_timed = size != "check"
                result = measure(epoch, case, seconds) if is_timed else {"rows": sum(map(_length, epoch()))}
                results.setdefault(name, {}).setdefault(size, {})[side] = result
        gc.collect()
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        module, sizes, root, seed, seconds = sys.argv[1:]
        print(json.dumps(sweep(module, json.loads(sizes), Path(root), int(seed), float(seconds))))
