"""Everyday tf.data programs. Each gets `data`, which is `tf.data` or `infeed`, and is the same for both.

They compute with Python's operators, since functions that call `tf.*` must be rewritten to be ported.
"""

from inspect import isfunction
from pathlib import Path

import numpy as np

FEATURES = np.arange(24, dtype=np.float32).reshape(12, 2)
LABELS = np.array([0, 1, 0, 0, 2, 1, 0, 0, 0, 2, 1, 0])
SENTENCES = [[1], [2, 3, 4], [5, 6], [7, 8, 9, 10], [11], [12, 13, 14]]


def _sentences(data):
    return data.Dataset.from_generator(lambda: SENTENCES, output_types=np.int32, output_shapes=(None,))


def train_on_arrays(data):
    dataset = data.Dataset.from_tensor_slices((FEATURES, LABELS)).shuffle(100, seed=1)
    dataset = (
        dataset.map(lambda x, y: (x / 2, y), num_parallel_calls=data.AUTOTUNE).batch(5).prefetch(data.AUTOTUNE)
    )
    return sorted(float(value) for x, _ in dataset.as_numpy_iterator() for value in x.flat)


def split_train_and_validation(data):
    dataset = data.Dataset.from_tensor_slices({"x": FEATURES, "y": LABELS})
    held_out = data.experimental.cardinality(dataset) // 4
    return [dataset.skip(held_out).batch(4), dataset.take(held_out).batch(4)]


def cache_and_prefetch_with_the_old_constant(data):
    return data.Dataset.range(5).map(lambda x: x * x).cache().repeat(2).prefetch(data.experimental.AUTOTUNE)


def forecast_from_sliding_windows(data):
    dataset = data.Dataset.from_tensor_slices(FEATURES).window(4, shift=1, drop_remainder=True)
    return (
        dataset.flat_map(lambda window: window.batch(4)).map(lambda window: (window[:-1], window[-1])).batch(4)
    )


def windows_of_features_and_labels(data):
    dataset = data.Dataset.from_tensor_slices((FEATURES, LABELS)).window(3, 2, drop_remainder=True)
    return dataset.flat_map(lambda x, y: data.Dataset.zip((x.batch(3), y.skip(2))))


def look_at_windows(data):
    return [list(window.as_numpy_iterator()) for window in data.Dataset.range(7).window(3, 1, 2)]


def next_character_targets(data):
    sequences = data.Dataset.range(17).batch(5, drop_remainder=True)
    return sequences.map(lambda chunk: (chunk[:-1], chunk[1:])).batch(2)


def count_the_rows(data):
    return int(data.Dataset.range(20).filter(lambda x: x % 3 == 0).reduce(0, lambda count, _: count + 1))


def mean_of_a_column(data):
    total = data.Dataset.from_tensor_slices(FEATURES).reduce(
        np.zeros(2, np.float32), lambda total, x: total + x
    )
    return np.asarray(total) / len(FEATURES)


def fibonacci_numbers(data):
    start = np.int64(0), np.int64(1)
    return data.Dataset.counter().scan(start, lambda ab, _: ((ab[1], ab[0] + ab[1]), ab[0])).take(8)


def pad_sentences_from_a_generator(data):
    return _sentences(data).padded_batch(4, padded_shapes=[None])


def generator_with_arguments(data):
    def count(stop):
        yield from ((index, [index / 2] * 2) for index in range(stop))

    return data.Dataset.from_generator(count, args=[5], output_types=(np.int32, np.float32)).batch(2)


def ragged_sentences(data):
    return _sentences(data).ragged_batch(4)


def batch_by_label(data):
    dataset = data.Dataset.from_tensor_slices((FEATURES, LABELS))
    return dataset.group_by_window(lambda x, y: y, lambda key, rows: rows.batch(3), window_size=3)


def bucket_with_apply(data):
    bucketing = data.experimental.bucket_by_sequence_length(lambda length, _: length, [3], [2, 2])
    rows = [(len(sentence), sentence) for sentence in SENTENCES]
    return data.Dataset.from_generator(lambda: rows, (np.int32, np.int32), ([], [None])).apply(bucketing)


def alternate_between_sources(data):
    sources = [data.Dataset.from_tensors(word).repeat() for word in (b"foo", b"bar", b"baz")]
    return data.Dataset.choose_from_datasets(sources, data.Dataset.range(3).repeat(2))


def balance_the_classes(data):
    dataset = data.Dataset.from_tensor_slices((FEATURES, LABELS)).repeat()
    dataset = dataset.rejection_resample(lambda x, y: y, target_dist=[0.4, 0.4, 0.2], seed=0)
    labels = next(dataset.map(lambda label, row: row[1]).batch(3000).as_numpy_iterator())
    return np.round(np.bincount(labels) / len(labels), 1)


def oversample_a_rare_class(data):
    dataset = data.Dataset.from_tensor_slices(LABELS)
    parts = [dataset.filter(lambda y: y == 0).repeat(), dataset.filter(lambda y: y == 2).repeat()]
    mixed = data.experimental.sample_from_datasets(parts, weights=[0.5, 0.5], seed=0)
    return round(float(next(mixed.batch(2000).as_numpy_iterator()).mean()))


def pair_rows_with_seeds(data):
    seeds = data.Dataset.random(seed=4).batch(2)
    dataset = data.Dataset.zip((data.Dataset.range(3), seeds))
    first, again = ([seed.tolist() for _, seed in dataset.as_numpy_iterator()] for _ in range(2))
    return [
        first == again,
        len({tuple(seed) for seed in first}),
        all(0 <= min(s) <= max(s) < 2**32 for s in first),
    ]


def vocabulary(data):
    return data.Dataset.from_tensor_slices([b"to", b"be", b"or", b"not", b"to", b"be"]).unique().enumerate()


def everything_as_one_batch(data):
    dataset = data.Dataset.from_tensor_slices({"x": FEATURES, "y": LABELS})
    return dataset.batch(len(dataset)).get_single_element()


def read_files_with_a_known_length(data):
    for index in range(2):
        Path(f"{index}.txt").write_text(f"header\na{index}\nb{index}\n")
    reading = data.experimental.parallel_interleave(
        lambda path: data.TextLineDataset(path).skip(1), cycle_length=2
    )
    lines = data.Dataset.list_files("*.txt", shuffle=False).apply(reading)
    lines = lines.apply(data.experimental.assert_cardinality(4))
    return [len(lines), lines]


def read_binary_records(data):
    Path("images.bin").write_bytes(b"head" + b"0abc1def2ghi")
    return data.FixedLengthRecordDataset(["images.bin"], record_bytes=4, header_bytes=4).batch(2)


def look_up_a_batch_with_options(data):
    options = data.Options()
    options.experimental_distribute.auto_shard_policy = data.experimental.AutoShardPolicy.DATA
    dataset = data.Dataset.range(10).map(lambda x: x + 1).batch(4).with_options(options)
    return [dataset, data.experimental.at(data.Dataset.range(10).batch(4), 2)]


PROGRAMS = [
    value
    for name, value in list(globals().items())
    if isfunction(value) and value.__module__ == __name__ and name[0] != "_"
]
