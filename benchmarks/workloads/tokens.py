"""TFRecord shards of token lists: interleave, parse, shuffle, padded batch."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.workload import Workload

ROWS, FILES, SHUFFLE = 350_000, 30, 10_000


def uneven_counts(rng, rows, files):
    weights = rng.uniform(0.3, 1.7, files)
    return rng.multinomial(rows, weights / weights.sum())


def make(folder, rng, rows=ROWS):
    import infeed

    for index, count in enumerate(uneven_counts(rng, rows, FILES)):
        lengths = rng.lognormal(np.log(85), 0.57, count).clip(1, 512).astype(int)
        tokens = np.split(rng.integers(1, 50_000, lengths.sum()), lengths.cumsum()[:-1])
        with infeed.TFRecordWriter(folder / f"train-{index:02}.tfrecord") as writer:
            for each, label in zip(tokens, rng.integers(0, 1000, count), strict=True):
                writer.write(infeed.encode_example({"tokens": each, "label": label}))


def infeed_records(folder, block=16):
    import infeed

    files = infeed.Dataset.list_files(str(folder / "*.tfrecord"), seed=0)
    return files.interleave(infeed.TFRecordDataset, 8, block, num_parallel_calls=infeed.AUTOTUNE)


def infeed_rows(folder, block=16):
    import infeed

    features = {"tokens": infeed.VarLenFeature("int64"), "label": infeed.FixedLenFeature((), "int64")}
    return infeed_records(folder, block).parse_example(features)


def infeed_dataset(folder, batch=256, block=16, shuffle=SHUFFLE):
    return infeed_rows(folder, block).shuffle(shuffle, seed=0).padded_batch(batch)


def through_iter(dataset):
    return dataset.__iter__


def through_distribute(dataset):
    import infeed

    loader = infeed.distribute(dataset)
    return lambda: (step.batch if step.count == len(step.mask) else _real(step) for step in loader)


def _real(step):
    from infeed.block.structure import map_leaves

    return map_leaves(lambda leaf: leaf[step.mask], step.batch)


def through_multi_device(dataset):
    import infeed

    devices = ["numpy", "numpy"]
    return lambda: (b for each in infeed.MultiDeviceIterator(dataset, devices) for b in each if b is not None)


INTERFACES = {
    "infeed": through_iter,
    "infeed: distribute": through_distribute,
    "infeed: MultiDeviceIterator": through_multi_device,
}


def infeed_sides(build):
    return {
        name: lambda folder, through=through: through(build(folder)) for name, through in INTERFACES.items()
    }


def tf_records(folder, parallel, block=16):
    import tensorflow as tf

    def read(path):
        return tf.data.TFRecordDataset(path, buffer_size=1 << 20)

    files = tf.data.Dataset.list_files(str(folder / "*.tfrecord"), seed=0)
    return files.interleave(read, 8, block, num_parallel_calls=tf.data.AUTOTUNE if parallel else None)


def tf_batches(records, features, batch):
    import tensorflow as tf

    batches = records.shuffle(SHUFFLE, seed=0).batch(batch)
    return batches.map(lambda each: tf.io.parse_example(each, features), tf.data.AUTOTUNE).prefetch(
        tf.data.AUTOTUNE
    )


def tf_dataset(folder, parallel, batch=256, block=16):
    import tensorflow as tf

    features = {
        "tokens": tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }
    return tf_batches(tf_records(folder, parallel, block), features, batch)


def tf_sides(build):
    return {
        "tf.data: sequential interleave": lambda folder: build(folder, False).__iter__,
        "tf.data: parallel interleave": lambda folder: build(folder, True).__iter__,
    }


def _sides(**options):
    return infeed_sides(partial(infeed_dataset, **options)) | tf_sides(partial(tf_dataset, **options))


def _with_busy_consumer(side):
    """A training loop that holds the GIL half of the time, and could take 2.5M rows a second."""

    def build(folder):
        epoch = side(folder)

        def batches():
            for number, batch in enumerate(epoch()):
                if number % 20 == 19:
                    until = time.perf_counter() + 0.001
                    while time.perf_counter() < until:
                        pass
                    time.sleep(0.001)
                yield batch

        return batches

    return build


TOKENS = Workload(
    name="tokens",
    data="tokens",
    make=make,
    sides=_sides(),
    rows=lambda batch: batch["label"].shape[0],
    checksum=lambda batch: np.sum(batch["tokens"]) + np.sum(batch["label"]),
    against=("tf.data",),
    required=7,
)
_VARIANT = replace(TOKENS, suite="variants", required=None)
TOKENS_X10 = replace(_VARIANT, name="tokens-x10", data="tokens-x10", make=partial(make, rows=10 * ROWS))

WORKLOADS = [
    TOKENS,
    replace(_VARIANT, name="tokens-tenth", data="tokens-tenth", make=partial(make, rows=ROWS // 10)),
    TOKENS_X10,
    replace(_VARIANT, name="tokens-batch-8", sides=_sides(batch=8)),
    replace(_VARIANT, name="tokens-block-1", sides=_sides(block=1)),
    replace(_VARIANT, name="tokens-busy-loop", sides={k: _with_busy_consumer(v) for k, v in _sides().items()}),
]
