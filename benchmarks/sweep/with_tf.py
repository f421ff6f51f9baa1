"""The cases in tf.data, with functions in its own graph operators. Each runs with and without `prefetch`."""

import tempfile

import numpy as np
import tensorflow as tf

from benchmarks.sweep.cases import CYCLE
from benchmarks.sweep.data import IMAGE_SIDE, is_even, is_positive, parity, plus_one, running_sum

AUTOTUNE, Dataset, slices = tf.data.AUTOTUNE, tf.data.Dataset, tf.data.Dataset.from_tensor_slices
READ_BUFFER = 1 << 20


def _rows(d):
    if "tf_rows" not in vars(d):
        d.tf_rows = slices(d.array)
    return d.tf_rows


def _groups(d):
    return slices(d.array[: d.rows // d.batch * d.batch].reshape(-1, d.batch, d.width))


def _ragged(d):
    """From a cache, so that making rows of different lengths is not timed."""
    rows = Dataset.from_generator(lambda: d.ragged_pool, output_signature=tf.TensorSpec([None], tf.int32))
    return rows.cache().repeat(d.rows // len(d.pool))


def _generated(d):
    return Dataset.from_generator(lambda: iter(d.array), output_signature=tf.TensorSpec([d.width], tf.int32))


def _records(d):
    return tf.data.TFRecordDataset(d.paths("tfrecord"), buffer_size=READ_BUFFER)


def _parsed(records, d):
    features = {"x": tf.io.FixedLenFeature([d.width], tf.int64)}
    return records.batch(d.batch).map(lambda batch: tf.io.parse_example(batch, features), AUTOTUNE)


def _sequences(d):
    context = {"label": tf.io.FixedLenFeature((), tf.int64)}
    lists = {"x": tf.io.FixedLenSequenceFeature([d.width // 4], tf.float32)}
    batches = slices(d.sequence_examples).batch(d.batch)
    return batches.map(lambda batch: tf.io.parse_sequence_example(batch, context, lists)[:2], AUTOTUNE)


def _images(d):
    def decoded(jpeg):
        pixels = tf.io.decode_jpeg(jpeg, 3, ratio=8 if d.large else 1)
        return tf.cast(tf.image.resize(pixels, (IMAGE_SIDE, IMAGE_SIDE)), tf.uint8)

    return slices(d.jpegs).map(decoded, AUTOTUNE)


def _key(row):
    return tf.cast(parity(row), tf.int64)


def _noisy(row):
    return row + tf.random.uniform((), 0, 10, tf.int32)


ROWS = {
    "range": lambda d: Dataset.range(d.rows),
    "list_files": lambda d: Dataset.list_files(str(d.folder("empty") / "*.empty"), seed=0),
    "from_tensor_slices": _rows,
    "from_tensors": lambda d: Dataset.from_tensors(d.pool[0]).repeat(d.rows),
    "from_generator": _generated,
    "TFRecordDataset": _records,
    "TextLineDataset": lambda d: tf.data.TextLineDataset(d.paths("text"), buffer_size=READ_BUFFER),
    "CsvDataset": lambda d: tf.data.experimental.CsvDataset(
        d.paths("csv"), [tf.int64, tf.string], buffer_size=READ_BUFFER, header=True
    ),
    "map": lambda d: _rows(d).map(plus_one),
    "map-parallel": lambda d: _rows(d).map(plus_one, AUTOTUNE),
    "random_map": lambda d: _rows(d).map(_noisy),
    "filter": lambda d: _rows(d).filter(is_even),
    "take_while": lambda d: _rows(d).take_while(is_positive),
    "ignore_errors": lambda d: _rows(d).ignore_errors(),
    "decode_image": _images,
    "unbatch": lambda d: _groups(d).unbatch(),
    "shuffle": lambda d: _rows(d).shuffle(d.buffer, seed=0),
    "shuffle-full": lambda d: _rows(d).shuffle(d.rows, seed=0),
    "take": lambda d: _rows(d).take(d.rows // 2),
    "skip": lambda d: _rows(d).skip(d.rows // 10),
    "repeat": lambda d: _rows(d).repeat(2),
    "shard": lambda d: _rows(d).shard(2, 1),
    "enumerate": lambda d: _rows(d).enumerate(),
    "prefetch": _rows,
    "flat_map": lambda d: _groups(d).flat_map(slices),
    "interleave": lambda d: _groups(d).interleave(slices, CYCLE, 1),
    "interleave-unordered": lambda d: _groups(d).interleave(slices, CYCLE, 1),
    "zip": lambda d: Dataset.zip(_rows(d), _rows(d)),
    "concatenate": lambda d: _rows(d).concatenate(_rows(d)),
    "sample_from_datasets": lambda d: Dataset.sample_from_datasets([_rows(d), _rows(d)], seed=0),
    "cache": lambda d: _rows(d).map(plus_one).cache(),
    "cache-file": lambda d: _rows(d).map(plus_one).cache(f"{tempfile.mkdtemp()}/cache"),
    "choose_from_datasets": lambda d: Dataset.choose_from_datasets([_rows(d)] * 2, slices(d.numbers % 2)),
    "scan": lambda d: _rows(d).scan(np.int32(0), running_sum),
    # Each side drops other rows, so all take the same number.
    "rejection_resample": lambda d: (
        _rows(d).repeat().rejection_resample(parity, [0.4, 0.6], seed=0).take(d.rows // 2)
    ),
    "unique": lambda d: slices(d.numbers).unique(),
    "counter": lambda d: Dataset.counter().take(d.rows),
    "random": lambda d: Dataset.random(0).take(d.rows),
    "FixedLengthRecordDataset": lambda d: tf.data.FixedLengthRecordDataset(
        d.paths("fixed"), 4 * d.width, buffer_size=READ_BUFFER
    ),
}
BATCHES = {
    "window": lambda d: _rows(d).window(d.batch).flat_map(lambda rows: rows.batch(d.batch)),
    "group_by_window": lambda d: _rows(d).group_by_window(_key, lambda _, rows: rows.batch(d.batch), d.batch),
    "ragged_batch": lambda d: _ragged(d).ragged_batch(d.batch),
    "TfdsDataset": lambda d: _parsed(_records(d), d),
    "map-batched": lambda d: _rows(d).batch(d.batch).map(plus_one),
    "parse_example": lambda d: _parsed(slices(d.examples), d),
    "parse_sequence_example": _sequences,
    "padded_batch": lambda d: _ragged(d).padded_batch(d.batch),
    "bucket_by_sequence_length": lambda d: _ragged(d).bucket_by_sequence_length(
        tf.size, [d.width * 3 // 4], [d.batch] * 2
    ),
    "rebatch": lambda d: _groups(d).rebatch(d.batch * 3 // 4),
}


def sides(name, d):
    if name in ROWS or name in BATCHES:
        dataset = BATCHES[name](d) if name in BATCHES else ROWS[name](d).batch(d.batch)
        yield "tf.data", dataset.__iter__
        yield "tf.data: prefetch", dataset.prefetch(AUTOTUNE).__iter__
    # Tiny rows in memory only lose by threads.
    if name.startswith("interleave") and d.large:
        rows = _groups(d).interleave(slices, CYCLE, 1, AUTOTUNE, name == "interleave")
        yield "tf.data: parallel", rows.batch(d.batch).prefetch(AUTOTUNE).__iter__
