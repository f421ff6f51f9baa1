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

BOX_SECONDS, _LEAST_BATCHES = 0.1, 8


def _length(batch):
    if isinstance(batch, dict):
        return _length(next(iter(batch.values()))) if "__key__" not in batch else len(batch["__key__"])
    return _length(batch[0]) if isinstance(batch, tuple) else len(batch)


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


def measure(epoch, case):
    _, rows = timed_epoch(epoch, float("inf") if case.fills_cache else BOX_SECONDS / 4, least_batches=1)
    rates, deadline = [], perf_counter() + BOX_SECONDS
    while perf_counter() < deadline:
        rate, counted = timed_epoch(epoch, BOX_SECONDS)
        rates.append(rate)
        rows = counted or rows
    return {"rate": statistics.median(rates), "rows": rows}


def sweep(module, names, root, seed):
    library, results = importlib.import_module(f"benchmarks.sweep.{module}"), {}
    gc.freeze()
    shared = {}
    for name in names:
        case = CASES[name]
        for size in ("check", *case.sizes):
            data = shared.setdefault(case.shape(size), case.data(size, root, seed))
            for side, epoch in library.sides(name, data):
                result = {"rows": sum(map(_length, epoch()))} if size == "check" else measure(epoch, case)
                results.setdefault(name, {}).setdefault(size, {})[side] = result
        gc.collect()
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        print(json.dumps(sweep(sys.argv[1], sys.argv[4:], Path(sys.argv[2]), int(sys.argv[3]))))
