"""Token lists in memory: bucketing them by length, and packing them. Rates count the lists that went in."""

import random
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.workload import Workload

BOUNDARIES, BATCH_SIZES = [32, 64, 96, 128, 192, 256], [256, 128, 96, 64, 48, 32, 16]
PACKED_LENGTH, PACKED_BATCH = 2048, 16
BATCH_TOKENS, SORTED_ROWS = 16_384, 1000


def short_lengths(rng, rows):
    return rng.lognormal(np.log(85), 0.57, rows).clip(1, 512).astype(int)


def chat_lengths(rng, rows):
    """Conversations: half are under 500 tokens, and one in 17 is truncated to the packed length."""
    return rng.lognormal(np.log(500), 0.9, rows).clip(1, PACKED_LENGTH).astype(int)


def make(folder, rng, rows, draw=short_lengths):
    lengths = draw(rng, rows)
    np.savez(folder / "rows.npz", lengths=lengths, tokens=rng.integers(1, 50_000, lengths.sum(), np.int32))


def load(folder):
    with np.load(folder / "rows.npz") as data:
        return np.split(data["tokens"], data["lengths"].cumsum()[:-1])


def infeed_rows(folder):
    import infeed

    return infeed.Dataset.from_tensor_slices({"tokens": load(folder)})


def infeed_buckets(folder):
    rows = infeed_rows(folder)
    return rows.bucket_by_sequence_length(lambda row: len(row["tokens"]), BOUNDARIES, BATCH_SIZES).__iter__


def tf_buckets(folder, prefetch):
    import tensorflow as tf

    lists = load(folder)
    ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(lists), list(map(len, lists)))
    # The warm-up epoch fills the cache, so that slicing a ragged tensor is not timed.
    rows = tf.data.Dataset.from_tensor_slices(ragged).map(lambda tokens: {"tokens": tokens}).cache()
    batches = rows.bucket_by_sequence_length(lambda row: tf.shape(row["tokens"])[0], BOUNDARIES, BATCH_SIZES)
    return (batches.prefetch(tf.data.AUTOTUNE) if prefetch else batches).__iter__


def infeed_packs(folder, **options):
    return infeed_rows(folder).pack(PACKED_LENGTH, **options).batch(PACKED_BATCH).__iter__


def grain_rows(folder):
    import grain

    source = grain.MapDataset.source([{"tokens": tokens} for tokens in load(folder)])
    return source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def grain_packs(folder, packer, **options):
    import grain

    rows = grain_rows(folder)
    packed = getattr(grain.experimental, packer)(rows, length_struct={"tokens": PACKED_LENGTH}, **options)
    return packed.batch(PACKED_BATCH).__iter__


def _length(row):
    return len(row["tokens"])


def infeed_by_size(folder):
    return infeed_rows(folder).batch_by_size(BATCH_TOKENS, _length, buffer_size=SORTED_ROWS, seed=0).__iter__


def grain_by_size(folder):
    """Grain has no such operator, so a function makes the same batches from each buffer."""
    import grain

    class Cut(grain.experimental.FlatMapTransform):
        max_fan_out = SORTED_ROWS

        def flat_map(self, rows):
            rows, batches = sorted(rows, key=_length, reverse=True), []
            while rows:
                width = _length(rows[0])
                batch = np.zeros((min(BATCH_TOKENS // width, len(rows)), width), np.int32)
                for line, row in zip(batch, rows, strict=False):
                    line[: _length(row)] = row["tokens"]
                batches.append({"tokens": batch})
                del rows[: len(batch)]
            random.shuffle(batches)
            return batches

    buffers = grain_rows(folder).batch(SORTED_ROWS, batch_fn=list)
    return grain.experimental.FlatMapIterDataset(buffers, Cut()).__iter__


def _tokens(batch):
    return np.asarray(batch["tokens"]).sum(dtype=np.int64)


def _packing(name, sides, suite, **changes):
    workload = Workload(
        name=name,
        data="packed-sequences",
        make=partial(make, rows=30_000),
        sides=sides,
        rows=lambda batch: int(batch["tokens_segment_ids"].max(axis=1).sum()),
        checksum=lambda batch: _tokens(batch) + batch["tokens_positions"].sum(dtype=np.int64),
        against=("Grain",),
        required=5,
        suite=suite,
    )
    return replace(workload, **changes)


_first_fit = partial(grain_packs, packer="FirstFitPackIterDataset", shuffle_bins=False)
_best_fit = partial(grain_packs, packer="BestFitPackIterDataset", shuffle_bins=False)
_best_fit_sides = {
    "infeed": partial(infeed_packs, bins=64),
    "Grain: first fit, 64 bins": partial(_first_fit, num_packing_bins=64),
    "Grain: best fit, 64 bins": partial(_best_fit, num_packing_bins=64),
}
_chats = {"data": "chat-sequences", "make": partial(make, rows=30_000, draw=chat_lengths)}
WORKLOADS = [
    Workload(
        name="bucket",
        data="bucketed-sequences",
        make=partial(make, rows=50_000),
        sides={
            "infeed": infeed_buckets,
            "tf.data": partial(tf_buckets, prefetch=False),
            "tf.data: prefetch": partial(tf_buckets, prefetch=True),
        },
        rows=lambda batch: batch["tokens"].shape[0],
        checksum=lambda batch: _tokens(batch) + np.prod(batch["tokens"].shape),
        against=("tf.data",),
        required=5,
    ),
    _packing(
        "pack",
        {
            "infeed": infeed_packs,
            "Grain: first fit, 1 bin": partial(_first_fit, num_packing_bins=1),
            "Grain: first fit, 64 bins": partial(_first_fit, num_packing_bins=64),
        },
        "main",
    ),
    _packing(
        "pack-split",
        {
            "infeed": partial(infeed_packs, split=True),
            "Grain": partial(grain_packs, packer="ConcatThenSplitIterDataset"),
        },
        "variants",
    ),
    _packing("pack-bins", _best_fit_sides, "variants", required=50),
    _packing("pack-chat", _best_fit_sides, "variants", required=50, **_chats),
    Workload(
        name="by-size",
        sides={"infeed": infeed_by_size, "Grain": grain_by_size},
        rows=lambda batch: len(batch["tokens"]),
        checksum=lambda batch: _tokens(batch) + batch["tokens"].size,
        against=("Grain",),
        suite="variants",
        **_chats,
    ),
]
