"""The cases in infeed's natural spelling, through each of its interfaces."""

import tempfile
from functools import partial

import numpy as np

import infeed
from benchmarks.sweep.cases import CYCLE
from benchmarks.sweep.data import IMAGE_SIDE, is_even, is_positive, noisy, parity, plus_one, running_sum
from infeed import AUTOTUNE, Dataset

slices = Dataset.from_tensor_slices


def _rows(d):
    return slices(d.array)


def _groups(d):
    return slices(d.array[: d.rows // d.batch * d.batch].reshape(-1, d.batch, d.width))


def _sequences(d):
    context = {"label": infeed.FixedLenFeature((), "int64")}
    lists = {"x": infeed.FixedLenSequenceFeature((d.width // 4,), "float32")}
    return slices(d.sequence_examples).parse_sequence_example(context, lists)


ROWS = {
    "range": lambda d: Dataset.range(d.rows),
    "list_files": lambda d: Dataset.list_files(str(d.folder("empty") / "*.empty"), seed=0),
    "from_tensor_slices": _rows,
    "from_tensors": lambda d: Dataset.from_tensors(d.pool[0]).repeat(d.rows),
    "from_generator": lambda d: Dataset.from_generator(lambda: iter(d.array)),
    "from_iterable": lambda d: Dataset.from_iterable(list(d.array)),
    "from_sequence": lambda d: Dataset.from_sequence(list(d.array)),
    "TFRecordDataset": lambda d: infeed.TFRecordDataset(d.paths("tfrecord")),
    "TextLineDataset": lambda d: infeed.TextLineDataset(d.paths("text")),
    "TfdsDataset": lambda d: infeed.TfdsDataset(d.folder("tfrecord"), "train"),
    "ParquetDataset": lambda d: infeed.ParquetDataset(d.paths("parquet")),
    "CsvDataset": lambda d: infeed.CsvDataset(d.paths("csv")),
    "JsonlDataset": lambda d: infeed.JsonlDataset(d.paths("jsonl")),
    "TarDataset": lambda d: infeed.TarDataset(d.paths("tar")),
    "map": lambda d: _rows(d).map(plus_one),
    "map-parallel": lambda d: _rows(d).map(plus_one, AUTOTUNE),
    "map-batched": lambda d: _rows(d).map(plus_one, batched=True),
    "map-stateful": lambda d: _rows(d).map(plus_one, stateful=True),
    "random_map": lambda d: _rows(d).random_map(noisy, seed=0),
    "filter": lambda d: _rows(d).filter(is_even),
    "take_while": lambda d: _rows(d).take_while(is_positive),
    "ignore_errors": lambda d: _rows(d).ignore_errors(),
    "parse_example": lambda d: slices(d.examples).parse_example(
        {"x": infeed.FixedLenFeature((d.width,), "int64")}
    ),
    "parse_sequence_example": _sequences,
    "decode_image": lambda d: slices(d.jpegs).decode_image(size=IMAGE_SIDE),
    "pack": lambda d: slices({"x": d.ragged}).pack(2 * d.width),
    "unbatch": lambda d: _groups(d).unbatch(),
    "shuffle": lambda d: _rows(d).shuffle(d.buffer, seed=0),
    "shuffle-full": lambda d: _rows(d).shuffle(seed=0),
    "take": lambda d: _rows(d).take(d.rows // 2),
    "skip": lambda d: _rows(d).skip(d.rows // 10),
    "repeat": lambda d: _rows(d).repeat(2),
    "shard": lambda d: _rows(d).shard(2, 1),
    "enumerate": lambda d: _rows(d).enumerate(),
    "prefetch": lambda d: _rows(d).prefetch(),
    "flat_map": lambda d: _groups(d).flat_map(slices),
    "interleave": lambda d: _groups(d).interleave(slices, CYCLE, 1, AUTOTUNE),
    "interleave-unordered": lambda d: _groups(d).interleave(slices, CYCLE, 1, AUTOTUNE, False),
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
    "split": lambda d: _rows(d).split([0.75, 0.25])[0],
    "FixedLengthRecordDataset": lambda d: infeed.FixedLengthRecordDataset(d.paths("fixed"), 4 * d.width),
}
BATCHES = {
    "window": lambda d: _rows(d).window(d.batch).flat_map(lambda rows: rows.batch(d.batch)),
    "group_by_window": lambda d: _rows(d).group_by_window(parity, lambda _, rows: rows.batch(d.batch), d.batch),
    "ragged_batch": lambda d: slices(d.ragged).ragged_batch(d.batch),
    "batch_by_size": lambda d: slices(d.ragged).batch_by_size(d.batch * d.width, len, seed=0),
    "batch-collate": lambda d: _rows(d).batch(d.batch, collate_fn=np.stack),
    "padded_batch": lambda d: slices(d.ragged).padded_batch(d.batch),
    "bucket_by_sequence_length": lambda d: slices(d.ragged).bucket_by_sequence_length(
        len, [d.width * 3 // 4], [d.batch] * 2
    ),
    "rebatch": lambda d: _groups(d).rebatch(d.batch * 3 // 4),
}


def _through_multi_device(dataset):
    rounds = infeed.MultiDeviceIterator(dataset, ["numpy", "numpy"])
    return (batch for batches in rounds for batch in batches if batch is not None)


def _through_distribute(loader):
    return (range(step.count) for step in loader)


def sides(name, d):
    """Plain loops, which keep their worker processes between epochs, as DataLoader does here."""
    dataset = BATCHES[name](d) if name in BATCHES else ROWS[name](d).batch(d.batch)
    yield "infeed", dataset.__iter__
    yield "infeed: MultiDeviceIterator", partial(_through_multi_device, dataset)
    yield "infeed: distribute", partial(_through_distribute, infeed.distribute(dataset))
