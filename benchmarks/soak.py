"""Run pipelines over and over, check their rows, and fail unless what the process holds stays flat."""

import argparse
import gc
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from itertools import islice, product
from pathlib import Path

import numpy as np
import psutil

import infeed
from infeed import AUTOTUNE, Dataset

ROWS, FILES, BATCH = 6000, 6, 32
FEATURES = {"id": infeed.FixedLenFeature((), "int64"), "tokens": infeed.VarLenFeature("int64")}
# By how much the last third of the rounds may exceed the middle third. The first third warms up.
ALLOWED_GROWTH = {"megabytes": 16, "threads": 0, "descriptors": 0, "children": 0}


def _tokens(number):
    return np.full(1 + number % 50, number)


def write_files(folder):
    for index, numbers in enumerate(np.array_split(np.arange(ROWS), FILES)):
        with infeed.TFRecordWriter(folder / f"{index}.tfrecord{'.gz' * (index % 2)}") as writer:
            for number in numbers:
                writer.write(infeed.encode_example({"id": number, "tokens": _tokens(number)}))


def _row(number):
    return {"id": number, "tokens": _tokens(number)}


def _unless_extra(number):
    if number >= ROWS:
        raise ValueError("a bad row")
    return _row(number)


def pipelines(folder):
    """Functions that build datasets of the same rows."""

    def files(**options):
        paths = Dataset.list_files(str(folder / "*.tfrecord*"))
        return paths.interleave(infeed.TFRecordDataset, 4, 8, AUTOTUNE, **options).parse_example(FEATURES)

    return {
        "files": lambda: files().shuffle(1000),
        "unordered files": lambda: files(deterministic=False),
        "threads": lambda: Dataset.range(ROWS).shuffle().map(_row, 4).prefetch(),
        "processes": lambda: Dataset.range(ROWS).shuffle(500).map(_row, 2, executor="processes"),
        "bad rows": lambda: (
            Dataset.range(ROWS + 20).shuffle().map(_unless_extra, AUTOTUNE).ignore_errors(False)
        ),
        "generator": lambda: Dataset.from_generator(lambda: map(_row, range(ROWS))).prefetch(),
    }


def _ids(batch, mask=slice(None)):
    ids, tokens = batch["id"][mask], batch["tokens"][mask]
    real = np.arange(tokens.shape[1]) <= ids[:, None] % 50
    if not np.array_equal(tokens, ids[:, None] * real):
        raise AssertionError(f"wrong tokens in the rows {ids}")
    return ids.tolist()


# How to start an iterator, and the rows in one of its elements.
INTERFACES = {
    "iter": (iter, _ids),
    "MultiDeviceIterator": (
        lambda dataset: infeed.MultiDeviceIterator(dataset, ["numpy"] * 3),
        lambda batches: [number for batch in batches if batch is not None for number in _ids(batch)],
    ),
    "distribute": (
        lambda dataset: iter(infeed.distribute(dataset, devices=["numpy"] * 2)),
        lambda steps: [number for step in steps for number in _ids(step.batch, step.mask)],
    ),
}


def exercise(dataset, interface, rng):
    """One epoch in up to four pieces, each resumed from the last, and then one that is dropped part-way."""
    start, ids = INTERFACES[interface]
    seen, state = Counter(), None
    for length in [*rng.choices(range(60), k=rng.randrange(4)), None]:
        with start(dataset) as elements:
            if state:
                elements.load_state_dict(json.loads(state))
            for element in islice(elements, length):
                seen.update(ids(element))
            state = json.dumps(elements.state_dict())
            if length and seen.total() >= ROWS:
                break
    if seen != Counter(range(ROWS)):
        raise AssertionError(f"{seen.total()} rows arrived, and {len(seen)} different ones, of {ROWS}")
    for element in islice(start(dataset), rng.randrange(1, 20)):
        ids(element)


def sample():
    """What the process holds between rounds, once dropped iterators have had a moment to end."""
    gc.collect()
    time.sleep(0.2)
    process = psutil.Process()
    children = process.children(recursive=True)
    return {
        "megabytes": round(sum(each.memory_full_info().uss for each in [process, *children]) / 1e6),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "children": len(children),
    }


def growth(samples):
    third = len(samples) // 3
    middle, last = samples[-2 * third : -third], samples[-third:]
    return {
        key: statistics.median_low(each[key] for each in last)
        - statistics.median_high(each[key] for each in middle)
        for key in ALLOWED_GROWTH
    }


def soak(folder, minutes, duty, rng):
    """Each round runs every pipeline through every interface: on a dataset that is kept, or on a new one."""
    write_files(folder)
    builders = pipelines(folder)
    kept = {name: build().padded_batch(BATCH) for name, build in builders.items()}
    samples, start = [], time.monotonic()
    while time.monotonic() < start + 60 * minutes or len(samples) < 3:
        began = time.monotonic()
        for name, interface in product(builders, INTERFACES):
            try:
                fresh = rng.random() < 0.3
                exercise(builders[name]().padded_batch(BATCH) if fresh else kept[name], interface, rng)
            except Exception as error:
                error.add_note(f"in round {len(samples)}, with {name!r} through {interface}")
                raise
        # A whole epoch that is not closed leaves the kept dataset the same idle workers in every round.
        for _ in kept["processes"]:
            pass
        time.sleep((time.monotonic() - began) * (1 / duty - 1))
        samples.append(sample())
        print(
            f"{time.monotonic() - start:6.0f} s", *(f"{n} {key}" for key, n in samples[-1].items()), flush=True
        )
    return samples


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--duty", type=float, default=1, help="the share of the time to work; the rest is idle")
    parser.add_argument("--seed", type=int, default=0, help="picks the places to stop and resume")
    options = parser.parse_args()
    if not 0 < options.duty <= 1:
        parser.error("--duty must be above 0 and at most 1")
    with tempfile.TemporaryDirectory() as folder:
        samples = soak(Path(folder), options.minutes, options.duty, random.Random(options.seed))
    grown = growth(samples)
    print(f"{len(samples)} rounds with the right rows. Growth from the middle third to the last: {grown}")
    if leaks := [key for key, allowed in ALLOWED_GROWTH.items() if grown[key] > allowed]:
        sys.exit(f"not flat: {', '.join(leaks)}")


if __name__ == "__main__":
    main()
