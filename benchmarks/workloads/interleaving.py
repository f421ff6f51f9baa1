"""Interleave at its two extremes: inputs that are slow, and inputs that are many and tiny."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.workload import Workload
from benchmarks.workloads.python_functions import no_data

INPUTS, READS, CYCLE, READ_SECONDS = 64, 12, 16, 0.02
TINY_INPUTS = 100_000


def slow_rows(index):
    for read in range(READS):
        time.sleep(READ_SECONDS)
        yield index * READS + read


def infeed_slow(_folder, calls):
    from infeed import Dataset

    return (
        Dataset.range(INPUTS)
        .interleave(lambda i: Dataset.from_generator(slow_rows, args=[i]), CYCLE, 1, calls)
        .__iter__
    )


def bare_threads(_folder):
    """The bound: 16 reads in flight at all times, in any order."""

    def epoch():
        with ThreadPoolExecutor(CYCLE) as pool:
            for rows in pool.map(list, map(slow_rows, range(INPUTS))):
                yield from rows

    return epoch


def infeed_tiny(_folder, calls):
    from infeed import Dataset

    return (
        Dataset.range(TINY_INPUTS)
        .interleave(lambda i: Dataset.range(i, i + 3), CYCLE, 1, calls)
        .batch(256)
        .__iter__
    )


def tf_tiny(_folder, calls):
    from tensorflow import data

    rows = data.Dataset.range(TINY_INPUTS).interleave(lambda i: data.Dataset.range(i, i + 3), CYCLE, 1, calls)
    return rows.batch(256).prefetch(data.AUTOTUNE).__iter__


WORKLOADS = [
    Workload(
        name="slow-sources",
        data="none",
        make=no_data,
        sides={
            "infeed": partial(infeed_slow, calls=-1),
            "infeed: 16 calls": partial(infeed_slow, calls=CYCLE),
            "16 bare threads": bare_threads,
        },
        rows=lambda _: 1,
        checksum=int,
        against=("16 bare threads",),
        required=0.9,
    ),
    Workload(
        name="tiny-inputs",
        data="none",
        make=no_data,
        sides={
            "infeed": partial(infeed_tiny, calls=-1),
            "infeed: sequential": partial(infeed_tiny, calls=None),
            "tf.data: parallel": partial(tf_tiny, calls=-1),
            "tf.data: sequential": partial(tf_tiny, calls=None),
        },
        rows=lambda batch: batch.shape[0],
        checksum=lambda batch: sum(map(int, batch)),
        against=("tf.data",),
        suite="variants",
    ),
]
