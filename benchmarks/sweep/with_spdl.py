"""The cases in SPDL, told to keep order and to raise. It is quickest when each task is a whole batch."""

import os
from functools import partial

import numpy as np
from spdl.pipeline import PipelineBuilder

from benchmarks.sweep.data import is_even, plus_one

CORES = len(os.sched_getaffinity(0))


def _batches(d):
    return [d.array[start : start + d.batch] for start in range(0, d.rows, d.batch)]


def _mapped(rows):
    return np.array(list(map(plus_one, rows)))


def _tasks(function, concurrency, d):
    builder = PipelineBuilder().add_source(_batches(d))
    return builder.pipe(function, concurrency=concurrency, output_order="input")


def _aggregated(d):
    return PipelineBuilder().add_source(d.array).aggregate(d.batch).pipe(np.array)


CASES = {
    "from_generator": _aggregated,
    "from_iterable": _aggregated,
    "map": partial(_tasks, _mapped, 1),
    "map-parallel": partial(_tasks, _mapped, CORES),
    "map-batched": partial(_tasks, plus_one, 1),
    "filter": partial(_tasks, lambda rows: np.array(list(filter(is_even, rows))), 1),
}


def _epoch(builder):
    pipeline = builder.build(num_threads=CORES, max_failures=0)
    with pipeline.auto_stop():
        yield from pipeline


def sides(name, d):
    if name in CASES:
        yield "SPDL", partial(_epoch, CASES[name](d).add_sink(4))
