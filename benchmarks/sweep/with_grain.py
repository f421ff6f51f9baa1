"""The cases in Grain, without read threads unless the case is about them."""

import os

import grain
from grain import MapDataset, experimental

from benchmarks.sweep.cases import CYCLE
from benchmarks.sweep.data import is_even, noisy, plus_one

NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
THREADS = grain.ReadOptions(num_threads=len(os.sched_getaffinity(0)), prefetch_buffer_size=8)


def _rows(d):
    return MapDataset.source(d.array)


def _stream(rows):
    return rows.to_iter_dataset(NO_THREADS)


def _files(reader, paths):
    return experimental.InterleaveIterDataset(list(map(reader, paths)), cycle_length=1)


def _interleaved(d):
    groups = MapDataset.source(d.array[: d.rows // d.batch * d.batch].reshape(-1, d.batch, d.width))
    inner = groups.map(lambda group: _stream(MapDataset.source(group)))
    return experimental.InterleaveIterDataset(inner, cycle_length=CYCLE)


def _packed(d):
    rows = _stream(MapDataset.source(d.ragged).map(lambda row: {"x": row}))
    return experimental.FirstFitPackIterDataset(
        rows, length_struct={"x": 2 * d.width}, num_packing_bins=1, shuffle_bins=False
    )


ROWS = {
    "range": lambda d: MapDataset.range(d.rows),
    "from_tensor_slices": _rows,
    "from_sequence": lambda d: MapDataset.source(list(d.array)),
    "ParquetDataset": lambda d: _files(experimental.ParquetIterDataset, d.paths("parquet")),
    "map": lambda d: _rows(d).map(plus_one),
    "map-parallel": lambda d: _rows(d).map(plus_one),
    "map-stateful": lambda d: _stream(_rows(d)).map(plus_one),
    "random_map": lambda d: _rows(d).random_map(noisy, seed=0),
    "filter": lambda d: _stream(_rows(d).filter(is_even)),
    "pack": _packed,
    "shuffle": lambda d: experimental.WindowShuffleMapDataset(_rows(d), window_size=d.buffer, seed=0),
    "shuffle-full": lambda d: _rows(d).shuffle(seed=0),
    "take": lambda d: _rows(d)[: d.rows // 2],
    "skip": lambda d: _rows(d)[d.rows // 10 :],
    "repeat": lambda d: _rows(d).repeat(2),
    "shard": lambda d: _rows(d)[1::2],
    "enumerate": lambda d: _rows(d).map_with_index(lambda index, row: (index, row)),
    "prefetch": _rows,
    "interleave": _interleaved,
    "zip": lambda d: experimental.ZipMapDataset([_rows(d), _rows(d)]),
    "concatenate": lambda d: MapDataset.concatenate([_rows(d), _rows(d)]),
    "sample_from_datasets": lambda d: MapDataset.mix([_rows(d), _rows(d)]),
}


def sides(name, d):
    if name not in ROWS:
        return
    batches = ROWS[name](d).batch(d.batch)
    indexed = isinstance(batches, MapDataset)
    yield "Grain", (_stream(batches) if indexed else batches).__iter__
    # NumPy releases the GIL while it copies large rows.
    if indexed and d.large:
        yield "Grain: threads", batches.to_iter_dataset(THREADS).__iter__
