"""A true global shuffle of the records of tokens, in batches of unparsed records."""

import importlib.util
import os
import zlib
from functools import partial

from benchmarks.workload import Workload
from benchmarks.workloads import tokens

BATCH = 256


def make(folder, rng):
    """Each shard as TFRecord, and converted to the ArrayRecord form that is quickest to read at random."""
    from array_record.python.array_record_module import ArrayRecordWriter

    import infeed

    tokens.make(folder, rng)
    for path in folder.glob("*.tfrecord"):
        writer = ArrayRecordWriter(str(path.with_suffix(".array_record")), "group_size:1,uncompressed")
        for record in infeed.TFRecordDataset(path):
            writer.write(record)
        writer.close()


def infeed_records(folder):
    import infeed

    # The indexes go away with the data.
    os.environ["INFEED_CACHE_DIR"] = str(folder)
    return infeed.TFRecordDataset(folder / "*.tfrecord")


def infeed_dataset(folder):
    return infeed_records(folder).shuffle(seed=0).batch(BATCH)


def infeed_array_records(folder):
    import infeed

    return infeed.ArrayRecordDataset(folder / "*.array_record").shuffle(seed=0).batch(BATCH).__iter__


def grain_batches(folder, workers):
    import grain

    source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.glob("*.array_record"))))
    batches = grain.MapDataset.source(source).shuffle(seed=0).batch(BATCH, batch_fn=list)
    length, alone = len(batches), grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    # One endless iterator, so that the workers start only once.
    dataset = batches.repeat().to_iter_dataset(alone)
    if workers:
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=16))
    iterator = iter(dataset)
    return lambda: (next(iterator) for _ in range(length))


SHUFFLE = Workload(
    name="shuffle",
    data="shuffle",
    make=make,
    sides={
        "infeed": lambda folder: infeed_dataset(folder).__iter__,
        "infeed: ArrayRecord": infeed_array_records,
        "Grain: no workers": partial(grain_batches, workers=0),
        "Grain: workers": partial(grain_batches, workers=os.cpu_count()),
    },
    rows=len,
    checksum=lambda batch: sum(map(zlib.crc32, batch)),
    against=("Grain",),
    required=10,
    unavailable=lambda: None if importlib.util.find_spec("array_record") else "array-record is not installed",
)
WORKLOADS = [SHUFFLE]
