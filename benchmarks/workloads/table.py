"""Examples of 35 scalar features: interleave, parse, shuffle, batch."""

import numpy as np

from benchmarks.workload import Workload
from benchmarks.workloads import tokens

ROWS, BATCH = 200_000, 4096
DTYPES = {f"count_{index}": "int64" for index in range(22)} | {
    f"value_{index}": "float32" for index in range(13)
}


def make(folder, rng):
    import infeed

    for index, count in enumerate(tokens.uneven_counts(rng, ROWS, 16)):
        integers = rng.integers(0, 10 ** rng.integers(1, 8, 22), (count, 22)).tolist()
        floats = rng.normal(size=(count, 13)).tolist()
        with infeed.TFRecordWriter(folder / f"train-{index:02}.tfrecord") as writer:
            for left, right in zip(integers, floats, strict=True):
                writer.write(infeed.encode_example(dict(zip(DTYPES, left + right, strict=True))))


def infeed_dataset(folder):
    import infeed

    features = {key: infeed.FixedLenFeature((), dtype) for key, dtype in DTYPES.items()}
    return tokens.infeed_records(folder).parse_example(features).shuffle(tokens.SHUFFLE, seed=0).batch(BATCH)


def tf_dataset(folder, parallel):
    import tensorflow as tf

    features = {key: tf.io.FixedLenFeature((), dtype) for key, dtype in DTYPES.items()}
    return tokens.tf_batches(tokens.tf_records(folder, parallel), features, BATCH)


def checksum(batch):
    """Of the floats' bits, since their sum depends on their order."""
    return sum(int(np.asarray(column).view(np.uint32).sum(dtype=np.int64)) for column in batch.values())


WORKLOADS = [
    Workload(
        name="table",
        data="table",
        make=make,
        sides=tokens.infeed_sides(infeed_dataset) | tokens.tf_sides(tf_dataset),
        rows=lambda batch: batch["count_0"].shape[0],
        checksum=checksum,
        against=("tf.data",),
        required=6,
    )
]
