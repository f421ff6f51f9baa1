"""Windows, scans and tf.data's other small operators, with the same code on both sides."""

from functools import partial

import numpy as np

from benchmarks.workload import Workload

ROWS, WINDOW, BATCH, CLASSES, RECORD = 100_000, 32, 256, 8, 256


def make(folder, rng):
    np.save(folder / "series.npy", rng.integers(0, 100, (ROWS, 4)).astype(np.float32))
    np.save(folder / "numbers.npy", rng.integers(0, ROWS, ROWS))
    (folder / "records").write_bytes(rng.bytes(ROWS * RECORD))


def slices(data, folder, name="numbers"):
    return data.Dataset.from_tensor_slices(np.load(folder / f"{name}.npy"))


def windows(data, folder):
    each = slices(data, folder, "series").window(WINDOW, shift=1, drop_remainder=True)
    return each.flat_map(lambda window: window.batch(WINDOW)).batch(BATCH)


def shifted_batches(data, folder):
    return slices(data, folder, "series").batch(WINDOW, drop_remainder=True, shift=1).batch(BATCH)


def window_rows(data, folder):
    each = slices(data, folder, "series").take(ROWS // 10).window(WINDOW, shift=1, drop_remainder=True)
    return each.flat_map(lambda window: window.skip(1).batch(WINDOW).map(lambda x: x + 1)).batch(BATCH)


def filtered_windows(data, folder):
    """The rows decide what this function gives, so infeed cannot run it on many windows at once."""
    each = slices(data, folder).take(ROWS // 50).window(WINDOW, shift=1)
    return each.flat_map(lambda window: window.filter(lambda x: x % 2 == 0)).batch(BATCH)


def interleaved_windows(data, folder):
    """Only a `flat_map` straight after `window` works in bulk. Here each window is an inner dataset."""
    each = slices(data, folder, "series").take(ROWS // 20).window(WINDOW, shift=1, drop_remainder=True)
    return each.interleave(lambda window: window.batch(WINDOW), 4).batch(BATCH)


def group_by_window(data, folder):
    return slices(data, folder).group_by_window(
        lambda x: x % CLASSES, lambda _, rows: rows.batch(WINDOW), WINDOW
    )


def scan(data, folder):
    return slices(data, folder).scan(np.int64(0), lambda total, x: (total + x, total)).batch(BATCH)


def reduce(data, folder):
    rows = slices(data, folder)
    return lambda: [np.full(ROWS, rows.reduce(np.int64(0), lambda total, x: total + x))]


def choose(data, folder):
    rows = slices(data, folder)
    return data.Dataset.choose_from_datasets(
        [rows] * CLASSES, data.Dataset.from_tensor_slices(np.load(folder / "numbers.npy") % CLASSES)
    ).batch(BATCH)


def ragged_batch(data, folder):
    return slices(data, folder).map(lambda x: (x, _numbers_below(data)(x % 64))).ragged_batch(BATCH)


def _numbers_below(data):
    if data.__name__ == "infeed":
        return np.arange
    import tensorflow as tf

    return tf.range


def resample(data, folder):
    """Each side drops other rows, so both give the same number."""
    rows = slices(data, folder).repeat().rejection_resample(lambda x: x % 2, [0.3, 0.7], seed=0)
    return rows.take(ROWS // 4).batch(BATCH)


def asserted(data, folder):
    return (
        slices(data, folder)
        .take(ROWS)
        .filter(lambda x: x >= 0)
        .apply(data.experimental.assert_cardinality(ROWS))
        .batch(BATCH)
    )


def _side(library, build, folder):
    if library == "infeed":
        import infeed as data
    else:
        from tensorflow import data
    built = build(data, folder)
    if callable(built):
        return built
    return (built if library == "infeed" else built.prefetch(data.AUTOTUNE)).__iter__


def _first(batch):
    return batch[0] if isinstance(batch, tuple) else batch


def _total(batch):
    return np.asarray(_first(batch)).sum(dtype=np.int64)


def _workload(name, build, required=1, checksum=_total, more=()):
    builds = {"infeed": build, **dict(more), "tf.data": build}
    return Workload(
        name=name,
        data="operators",
        make=make,
        sides={side: partial(_side, side.partition(":")[0], each) for side, each in builds.items()},
        rows=lambda batch: _first(batch).shape[0],
        checksum=checksum,
        against=("tf.data",),
        required=required,
        suite="variants",
    )


WORKLOADS = [
    _workload("windows", windows, 10, more={"infeed: batch(shift=)": shifted_batches}),
    _workload("window-function", window_rows),
    _workload("window-filter", filtered_windows),
    _workload("window-interleave", interleaved_windows),
    _workload("group-by-window", group_by_window),
    _workload("scan", scan),
    _workload("reduce", reduce),
    _workload("choose", choose),
    _workload("ragged-batch", ragged_batch),
    _workload("resample", resample, checksum=lambda _: 1),
    _workload("unique", lambda data, folder: slices(data, folder).unique().batch(BATCH)),
    _workload("assert-cardinality", asserted),
    _workload("counter", lambda data, _: data.Dataset.counter().take(ROWS).batch(BATCH)),
    _workload("random", lambda data, _: data.Dataset.random(0).take(ROWS).batch(BATCH), checksum=lambda _: 1),
    _workload(
        "fixed-length",
        lambda data, folder: data.FixedLengthRecordDataset(str(folder / "records"), RECORD).batch(BATCH),
        checksum=lambda batch: sum(record[0] for record in np.asarray(batch)),
    ),
]
