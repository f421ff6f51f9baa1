"""The pipelines whose states were recorded. Add to them, but never change one, nor a function's name.

Only public names are used here, so that the release can run this module too.
"""

import os
import threading
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

import infeed
from infeed import Dataset

HERE = Path(__file__).parent
DATA = HERE / "data"
LENGTH = 24
R, mix = Dataset.range, Dataset.sample_from_datasets

# The rows that `counted` has seen.
CALLS = []
# The recorder clears this to hold some rows back, which leaves gaps in unordered states.
RELEASED = threading.Event()
RELEASED.set()


class Case(NamedTuple):
    build: Callable[[], Dataset]
    # The rows are batches already, so their dtypes are compared.
    batched: bool = False
    # False where a new run may differ from the recorded one, though a saved state may not.
    repeatable: bool = True
    # The stops at which an unordered pipeline is saved. Its rows are compared as multisets.
    unordered: tuple[int, ...] = ()
    # Where `take` follows unordered rows: all the rows that it may take.
    pool: tuple[int, ...] = ()
    readers: tuple[str, ...] = ("iterator",)


def draw(row, rng):
    return int(row) * 1000 + int(rng.integers(1000))


def double(row):
    return 2 * row


def kept(row):
    return row % 3 != 1


def picky(row):
    if row % 7 == 3:
        raise KeyError(int(row))
    return row


def counted(row):
    CALLS.append(row)
    return row + 100


def held(row):
    if row in (2, 6):
        # Where a pipeline cannot go on without this row, it comes late.
        RELEASED.wait(2)
    return row


def vector(row):
    return np.arange(1 + row % 4, dtype=np.int32) + np.int32(row % 1000)


def tokens(row):
    return {"x": vector(row)}


def inner(row):
    return R(10 * row, 10 * row + row % 4)


def inner_shuffled(row, size=None, seed=5):
    return R(10 * row, 10 * row + 5).shuffle(size, seed)


def inner_held(row):
    return R(8 * row, 8 * row + 8).map(held)


def example(row):
    return infeed.encode_example({"n": row, "v": np.ones(row % 3, np.float32)})


def picture(row):
    return (DATA / f"{row % 2}.png").read_bytes()


def generate():
    yield from range(LENGTH)


class Total:
    def __init__(self):
        self.total = 0

    def __call__(self, row):
        # A new epoch starts at row 0.
        self.total = self.total + int(row) if row else 0
        return self.total


class Resumable:
    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < LENGTH:
            self.place += 1
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {"place": self.place, "extra": (b"\xff", np.arange(2))}

    def load_state_dict(self, state):
        self.place = state["place"]


def lines(**options):
    return infeed.TextLineDataset(DATA / "*.txt", **options).map(int)


def read_lines(path):
    return infeed.TextLineDataset(path).map(int)


def records(**options):
    return infeed.TFRecordDataset(DATA / "*.tfrecord*", **options)


def tfds(split, **options):
    return infeed.TfdsDataset(HERE.parent / "tfds" / "made_up", split, **options).map(lambda row: row["id"])


def parts(count=3):
    """Their record numbers are equal, so only a part's place tells its draws from the others'."""
    return [R(100 * number, 100 * number + 5) for number in range(count)]


def left(datasets):
    return reduce(Dataset.concatenate, datasets)


def right(datasets):
    return reduce(lambda tail, head: head.concatenate(tail), reversed(datasets))


def drawn(dataset):
    return dataset.random_map(draw, 9)


NUMBER = {"n": infeed.FixedLenFeature((), "int64")}
SOURCES = {
    "range": lambda: R(40, 3, -2, output_type=np.int16),
    "from_tensor_slices": lambda: Dataset.from_tensor_slices(
        {"x": np.arange(20, dtype=np.float32).reshape(10, 2), "w": list("abcdefghié")}
    ),
    "from_tensors": lambda: Dataset.from_tensors((np.arange(2), "a")).repeat(9),
    "from_sequence": lambda: Dataset.from_sequence(list(range(LENGTH))),
    "from_sequence on threads": lambda: Dataset.from_sequence(list(range(LENGTH)), 2, executor="threads"),
    "from_generator": lambda: Dataset.from_generator(generate),
    "from_generator with args": lambda: Dataset.from_generator(range, infeed.TensorSpec((), "int32"), args=[9]),
    "from_iterable": lambda: Dataset.from_iterable(range(LENGTH)),
    "from_iterable with state": lambda: Dataset.from_iterable(Resumable()),
    "from_iterable with state, shuffled": lambda: Dataset.from_iterable(Resumable()).repeat(2).shuffle(5, 1),
}
READERS = {
    "list_files": lambda: Dataset.list_files(DATA / "*.txt", seed=1).map(os.path.basename),
    "list_files in order": lambda: Dataset.list_files(DATA / "*.txt", False).flat_map(read_lines),
    "list_files, interleave": lambda: drawn(
        Dataset.list_files(DATA / "*.txt", seed=2).interleave(read_lines, 2)
    ),
    "list_files unseeded": lambda: Dataset.list_files(DATA / "*.txt").interleave(read_lines, 3, 2, 2),
    "text": lambda: infeed.TextLineDataset(DATA / "*.txt"),
    "text in parallel": lambda: drawn(lines(num_parallel_reads=2)),
    "text compressed": lambda: drawn(infeed.TextLineDataset(DATA / "*.txt.gz").map(int)),
    "tfrecord": records,
    "tfrecord parsed": lambda: drawn(records(num_parallel_reads=3).parse_example(NUMBER).map(lambda r: r["n"])),
    "tfrecord as sequences": lambda: records().parse_sequence_example(NUMBER),
    "csv": lambda: infeed.CsvDataset(DATA / "*.csv"),
    "csv columns": lambda: drawn(infeed.CsvDataset(DATA / "*.csv", ["n"]).map(lambda row: row["n"])),
    "jsonl": lambda: infeed.JsonlDataset(DATA / "*.jsonl"),
    "jsonl columns": lambda: drawn(infeed.JsonlDataset(DATA / "*.jsonl", ["n"]).map(lambda row: row["n"])),
    "parquet": lambda: infeed.ParquetDataset(DATA / "*.parquet"),
    "parquet shuffled": lambda: drawn(
        infeed.ParquetDataset(DATA / "*.parquet", ["n"]).shuffle(99, 1).map(lambda row: row["n"])
    ),
    "tar": lambda: infeed.TarDataset(DATA / "*.tar"),
    "tar drawn": lambda: drawn(infeed.TarDataset(DATA / "*.tar").map(lambda row: int(row["__key__"]))),
    "tfds": lambda: tfds("train"),
    "tfds slice": lambda: drawn(tfds("train[2:9]+test[1:3]", shuffle_files=True, seed=3)),
    "tfds unseeded": lambda: tfds("train", shuffle_files=True),
}
# Each gets a dataset of integers.
OPERATORS = {
    "map": lambda d: d.map(double),
    "map on threads": lambda d: d.map(double, 3, executor="threads").map(double),
    "map batched": lambda d: d.map(double, batched=True),
    "map with signature": lambda d: d.map(int, output_signature=infeed.TensorSpec((), "uint8")),
    "map stateful": lambda d: d.map(Total(), stateful=True),
    "random_map": drawn,
    "random_map unseeded": lambda d: d.random_map(draw).map(double),
    "filter": lambda d: d.filter(kept),
    "take_while": lambda d: d.take_while(lambda row: row < 17),
    "ignore_errors": lambda d: d.map(picky).ignore_errors(False, max_errors=50),
    "take": lambda d: d.take(17),
    "skip": lambda d: d.skip(5),
    "shard": lambda d: d.shard(2, 1),
    "enumerate": lambda d: d.enumerate(3),
    "repeat": lambda d: drawn(d.repeat(2)),
    "repeat for ever": lambda d: drawn(d).repeat().take(55),
    "prefetch": lambda d: d.prefetch(3),
    "shuffle": lambda d: d.shuffle(7, 1),
    "shuffle unseeded": lambda d: d.shuffle(7),
    "shuffle above the length": lambda d: d.map(double).shuffle(100, 1),
    "shuffle once": lambda d: d.shuffle(7, 1, False).repeat(2),
    "flat_map": lambda d: drawn(d.flat_map(inner)),
    "interleave": lambda d: drawn(d.interleave(inner, 3, 2)),
    "interleave in parallel": lambda d: d.interleave(inner, 3, 1, 2),
    "zip": lambda d: Dataset.zip({"a": d, "b": drawn(d.skip(2))}),
    "concatenate": lambda d: drawn(d.concatenate(d)),
    "sample": lambda d: drawn(mix([d, d.map(double)], [1, 3], 4)),
    "sample unseeded": lambda d: mix([d, d.map(double)]),
    "cache": lambda d: drawn(d.shuffle(5, 2).cache().repeat(2)),
    "cache unseeded": lambda d: d.random_map(draw).cache(),
    "unbatch": lambda d: drawn(d.batch(5).unbatch()),
    "pack": lambda d: d.map(tokens).pack(6),
    "pack split": lambda d: d.map(tokens).pack({"x": 5}, split=True, drop_remainder=True),
    "parse_example": lambda d: d.map(example).parse_example(NUMBER),
    "decode_image": lambda d: d.map(picture).decode_image(
        size=(2, 2), crop=infeed.RandomResizedCrop(), flip=True, interpolation="nearest", seed=1
    ),
    "decode_image unseeded": lambda d: d.map(picture).decode_image(flip=True),
}
BATCHERS = {
    "batch": lambda d: d.batch(5),
    "batch without remainder": lambda d: d.batch(5, True).map(double),
    "batch with collate_fn": lambda d: d.batch(4, collate_fn=np.float32),
    "batch, shuffle": lambda d: d.batch(4).shuffle(3, 1),
    "padded_batch": lambda d: d.map(tokens).padded_batch(4, padding_values=-1, pad_to_multiple_of=3),
    "rebatch": lambda d: d.batch(7).rebatch(4),
    "rebatch with sizes": lambda d: d.batch(7).rebatch([2, 0, 3]),
    "rebatch replicas": lambda d: d.batch(7).rebatch(num_replicas=2),
    "bucket": lambda d: d.map(vector).bucket_by_sequence_length(len, [2, 4], [4, 4, 2]),
    "bucket after shuffle": lambda d: d.shuffle(5, 1).map(vector).bucket_by_sequence_length(len, [3], [4, 4]),
}
CONCATENATES = {
    "left": lambda: left(parts(4)),
    "right": lambda: right(parts(4)),
    "balanced": lambda: left([left(parts(2)), left(parts(3))]),
    "map between": lambda: left(parts(2)).map(double).concatenate(R(5)),
    "options between": lambda: left(parts(2)).with_options(infeed.Options()).concatenate(R(5)),
    "with empty parts": lambda: left([R(0), R(5), R(0), R(5), R(0)]),
    "of drawn parts": lambda: left([drawn(part) for part in parts()]).map(int),
    "of files": lambda: left([lines(), R(3), lines()]),
}
# In the release, a name or a prefetch between concatenates changed the draws.
HINTED_CONCATENATES = {
    "named last": lambda: left(parts(2)).concatenate(R(5), name="all"),
    "named": lambda: R(5).concatenate(R(100, 105), name="web").concatenate(R(200, 205)),
    "prefetched": lambda: left(parts(2)).prefetch(2).concatenate(R(200, 205)),
    "named on the right": lambda: R(200, 205).concatenate(R(5).concatenate(R(100, 105), name="web")),
    "prefetched on the right": lambda: R(200, 205).concatenate(left(parts(2)).prefetch(2)),
    "named and prefetched": lambda: (
        left([left(parts(2)).concatenate(R(4), name="a"), R(3)]).prefetch(1).concatenate(left(parts(2)))
    ),
}
ABOVE_CONCATENATE = {
    "drawn": lambda d: d.random_map(draw, 3),
    "shuffle": lambda d: d.shuffle(4, 1).random_map(draw, 3),
    "large shuffle": lambda d: d.shuffle(99, 1).random_map(draw, 3),
    "skip": lambda d: d.skip(7).random_map(draw, 3),
}
BELOW_SHUFFLE = {
    "range": lambda: R(15),
    "slices, map": lambda: Dataset.from_tensor_slices(np.arange(15)).map(double),
    "from_sequence": lambda: Dataset.from_sequence(list(range(15))),
    "random_map": lambda: drawn(R(15)),
    "concatenate": lambda: drawn(left(parts())),
    "zip": lambda: Dataset.zip(R(15), R(20).map(double)),
    "enumerate": lambda: R(15).enumerate(),
    "cache": lambda: R(15).map(double).cache(),
    "repeat": lambda: drawn(R(5).repeat(3)),
    "prefetch": lambda: R(15).prefetch(2),
    "take, skip": lambda: R(30).skip(3).take(15),
    "shard": lambda: R(30).shard(2, 1),
    "full shuffle": lambda: R(15).shuffle(seed=2),
    "sliding shuffle": lambda: R(15).shuffle(4, 2),
    "errors": lambda: R(15).map(picky),
}


def weights(count):
    return R(count).map(lambda step: np.array([step % 3, 1.0, step % 2]))


SHAPES = {
    "skip, skip": lambda: R(30).skip(3).skip(4),
    "skip, skip on files": lambda: lines().skip(3).skip(0).skip(4),
    "skip, skip after filter": lambda: R(30).filter(kept).skip(2).map(double).skip(3).prefetch(1).skip(1),
    "skip past the end": lambda: R(5).skip(3).skip(4).concatenate(R(3)),
    "skip a whole part": lambda: left(parts()).skip(5).skip(5),
    "skip over repeat": lambda: drawn(R(6).shuffle(seed=1).repeat(4).skip(8)),
    "take, take": lambda: R(30).take(20).take(12),
    "shard, shard": lambda: drawn(R(60).shard(2, 1).shard(3, 2)),
    "filter, filter": lambda: R(30).filter(kept).filter(lambda row: row % 2).map(double).filter(bool),
    "map, take, skip, shard": lambda: drawn(R(60)).map(double).take(50).skip(3).shard(3, 1),
    "shuffle of a long range": lambda: R(100_000).shuffle(seed=1).take(20),
    "long sliding shuffle": lambda: R(60_000).filter(bool).shuffle(500, 1).skip(30_000).take(12),
    "shuffle above a filter": lambda: R(20).filter(kept).shuffle(99, 1),
    "shuffle of exactly the length": lambda: R(15).shuffle(15, 1),
    "shuffle of one less": lambda: R(15).shuffle(14, 1),
    "full shuffle unseeded": lambda: R(15).shuffle().repeat(2),
    "full shuffle once": lambda: R(9).shuffle(None, 1, False).repeat(2),
    "large shuffle of batches": lambda: R(20).batch(3).shuffle(99, 1).unbatch(),
    "aligned shuffles": lambda: Dataset.zip(R(15).shuffle(4, 1), R(15).map(double).shuffle(4, 1)),
    "one shuffle used twice, unseeded": lambda: Dataset.zip(shared := R(15).shuffle(4), shared.map(double)),
    "three seeds, unseeded": lambda: mix([R(8).shuffle(), R(8).shuffle(3)]).random_map(draw),
    "zip, random_map": lambda: Dataset.zip(R(9), R(9).repeat()).random_map(
        lambda a, b, rng: draw(a + b, rng), 1
    ),
    "two random_maps": lambda: drawn(R(12).random_map(draw, 1).map(double)),
    "nested repeats": lambda: drawn(R(4).shuffle(3, 1).repeat(2).repeat(3)),
    "nested repeats with shuffles": lambda: (
        drawn(R(4)).repeat(2).shuffle(3, 1).repeat(2).shuffle(None, 2).repeat(2)
    ),
    "nested repeats in parts": lambda: drawn(R(3).repeat(2).concatenate(R(3).repeat(2).repeat(2)).repeat(2)),
    "nested repeats around a cache": lambda: drawn(R(4).shuffle(3, 1).repeat(2).cache().repeat(2).repeat(2)),
    "repeat of one pass": lambda: drawn(R(4).repeat(1).repeat(3).repeat(1)),
    "repeat of a random filter": lambda: drawn(R(3)).filter(lambda row: row % 3 == 0).repeat(12),
    "sources run out": lambda: drawn(mix([R(2), R(100, 120), R(0), R(200, 205)], [5, 1, 2, 3], 1)),
    "stop on empty": lambda: mix([R(6), R(100, 130)], seed=1, stop_on_empty_dataset=True),
    "a weight of zero": lambda: drawn(mix(parts(), [1, 0, 2], 1)),
    "same mixture each pass": lambda: mix(parts(), seed=1, rerandomize_each_iteration=False).repeat(2),
    "endless mixture": lambda: mix([part.shuffle(3, 2).repeat() for part in parts()], [0.2, 0.3, 0.5], 1).take(
        40
    ),
    "weights dataset": lambda: drawn(mix(parts(), weights(40), 1)),
    "short weights dataset": lambda: mix(parts(), weights(9), 1),
    "fifty sources": lambda: drawn(mix([R(10 * n, 10 * n + n % 4) for n in range(50)], range(1, 51), 1)),
    "fifty equal sources": lambda: mix([R(10 * n, 10 * n + 2) for n in range(50)], seed=1).shuffle(9, 2),
    "mixture of mixtures": lambda: drawn(mix([mix(parts(2), seed=2), mix(parts(), seed=3)], seed=1)),
    "inner full shuffle": lambda: R(5).interleave(inner_shuffled, 2, 2).repeat(2),
    "inner sliding shuffle": lambda: R(5).interleave(partial(inner_shuffled, size=3), 3, 1, 2).shuffle(4, 1),
    "inner shuffle unseeded": lambda: R(5).interleave(partial(inner_shuffled, seed=None), 2),
    "inner random_map": lambda: R(3).repeat(2).flat_map(lambda _: drawn(R(2).repeat(2))),
    "inner concatenate": lambda: R(3).flat_map(lambda _: drawn(left(parts()).skip(4))),
    "inner interleave": lambda: drawn(R(3).interleave(lambda n: R(n + 1).interleave(inner_shuffled, 2), 2)),
    "inner mixture": lambda: R(3).flat_map(lambda _: mix(parts(2), seed=1)),
    "inner errors": lambda: R(4).interleave(lambda n: R(5 * n, 5 * n + 5).map(picky), 2),
    "equal seeds on two random_maps": lambda: drawn(drawn(R(12))),
    "equal seeds on two shuffles": lambda: R(15).shuffle(4, 1).shuffle(4, 1),
    "equal seeds on two full shuffles": lambda: R(15).shuffle(seed=1).map(double).shuffle(seed=1),
    "equal seeds on two mixtures": lambda: mix([mix(parts(2), seed=1), R(9)], seed=1),
    "equal seeds on a shuffle and a random_map": lambda: drawn(R(15).shuffle(4, 9)),
}


def unordered(dataset, calls=4):
    return dataset.map(held, calls, False, executor="threads")


def merged():
    return R(4).interleave(inner_held, 4, 1, 4, False)


UNORDERED = {
    "map": lambda: unordered(R(LENGTH)),
    "random_map": lambda: R(LENGTH).random_map(
        lambda n, rng: draw(held(n), rng), 1, 4, False, executor="threads"
    ),
    "map on files": lambda: unordered(lines()),
    "map after filter": lambda: unordered(R(30).filter(kept)),
    "map after filters": lambda: unordered(R(40).filter(kept).map(abs).filter(lambda row: row % 5)),
    "map after fused maps": lambda: unordered(R(LENGTH).map(abs).map(int).map(abs)),
    "map after fused maps, filter": lambda: unordered(R(30).map(abs).map(abs).filter(kept)),
    "map after a parallel map, filter": lambda: unordered(R(30).map(abs, 2).map(abs).filter(kept)),
    "map after prefetch": lambda: unordered(R(30).map(abs).prefetch(2).filter(kept)),
    "map after shuffle": lambda: unordered(R(LENGTH).map(abs).shuffle(4, 1)),
    "map before maps": lambda: drawn(unordered(R(LENGTH)).map(double)),
    "map before filter": lambda: unordered(R(30)).filter(kept),
    "map before batch": lambda: unordered(R(40)).batch(2),
    "map before errors, batch": lambda: unordered(R(40).map(picky)).batch(2),
    "map before repeat": lambda: unordered(R(LENGTH)).repeat(2),
    "map before skip": lambda: unordered(R(LENGTH)).skip(0),
    "map in a part": lambda: unordered(R(LENGTH)).concatenate(unordered(R(50, 55))),
    "map before take": lambda: unordered(R(LENGTH)).take(16),
    "map after filter, before take": lambda: unordered(R(LENGTH).map(abs).filter(bool)).map(abs).take(16),
    "map before filter, take": lambda: unordered(R(LENGTH)).filter(bool).take(16),
    "two maps": lambda: unordered(R(LENGTH).map(abs, 3, False, executor="threads")),
    "two maps around a filter": lambda: unordered(R(30)).filter(kept).map(abs, 3, False, executor="threads"),
    "interleave": merged,
    "interleave, shuffle": lambda: merged().shuffle(4, 1),
    "interleave, two shuffles": lambda: drawn(merged().map(abs).shuffle(2, 1).prefetch(1).shuffle(3, 2)),
    "interleave, repeat, shuffle": lambda: merged().repeat(2).shuffle(4, 1),
    "interleaves, shuffle": lambda: left([R(50, 52), merged(), merged()]).shuffle(4, 1),
    "interleaves mixed, shuffle": lambda: mix([merged(), merged().map(double)], seed=2).shuffle(4, 1),
    "interleave, unbatch": lambda: merged().batch(4).unbatch(),
}


def _cases():
    loaders = ("devices", "DATA 1/2", "OFF 1/2")
    for name, build in SOURCES.items():
        yield name, Case(build, readers=("iterator", *loaders))
    for name, build in READERS.items():
        yield name, Case(build, readers=("iterator", *loaders, "FILE 1/2"))
    for name, apply in (OPERATORS | BATCHERS).items():
        case = partial(Case, batched=name in BATCHERS)
        yield name, case(lambda apply=apply: apply(R(LENGTH)), readers=("iterator", *loaders))
        yield f"{name} on files", case(lambda apply=apply: apply(lines()), readers=("iterator", "FILE 0/2"))
        if not name.startswith("decode_image"):
            yield f"{name} on errors", case(lambda apply=apply: apply(R(LENGTH).map(picky)))
    for name, build in (CONCATENATES | HINTED_CONCATENATES).items():
        for above, apply in ABOVE_CONCATENATE.items():
            yield (
                f"concatenate {name}, {above}",
                Case(
                    lambda apply=apply, build=build: apply(build()),
                    repeatable=name in CONCATENATES,
                    readers=("iterator", *loaders[:2]) if above == "drawn" else ("iterator",),
                ),
            )
    for name, build in BELOW_SHUFFLE.items():
        for size in (4, 99, None):
            yield f"{name}, shuffle({size})", Case(lambda build=build, size=size: build().shuffle(size, 1))
    for name, build in SHAPES.items():
        yield name, Case(build, repeatable=not name.startswith("equal seeds"))
    for name, build in UNORDERED.items():
        pool = tuple(range(LENGTH)) if name.endswith("take") else ()
        readers = ("iterator", "devices", "OFF 0/1") if name == "interleave, shuffle" else ("iterator",)
        yield f"unordered {name}", Case(build, repeatable=False, unordered=(3, 7), pool=pool, readers=readers)
    every = ("uneven devices", "DATA 0/1", "DATA 2/3 drop", "FILE 0/3 ragged", "OFF 0/2 drop")
    yield (
        "training",
        Case(lambda: drawn(lines().shuffle(5, 1)).repeat(2), readers=(*every, "function 1/2", *RANKS)),
    )
    yield "training unseeded", Case(lambda: lines().shuffle(5).random_map(draw), readers=(*every, *RANKS))
    yield "training in memory", Case(lambda: drawn(R(LENGTH).shuffle(seed=1)), readers=("AUTO ranks",))


RANKS = ("FILE ranks", "AUTO ranks")
CASES = {name: case._replace(repeatable=False) if "unseeded" in name else case for name, case in _cases()}


def local_lines():
    """A cache's name covers its files' paths and times of change, so those must be the same everywhere."""
    return infeed.TextLineDataset("/proc/self/cwd/*.txt").map(int).map(counted)


# What comes before `cache(path, version="1")`. None of these may run once the file is there.
CACHED = {
    "map": lambda: R(LENGTH).map(counted),
    "fused maps": lambda: R(LENGTH).map(counted, 2).map(double).prefetch(2).filter(kept).skip(1).skip(2),
    "slices": lambda: Dataset.from_tensor_slices(np.arange(9)).map(counted, name="count").repeat(2).repeat(2),
    "generator": lambda: Dataset.from_generator(generate).map(counted),
    "seeded": lambda: drawn(R(LENGTH).map(counted).shuffle(5, 1)),
    "unseeded": lambda: R(LENGTH).map(counted).shuffle(5).random_map(draw),
    "equal seeds": lambda: drawn(drawn(R(9).map(counted))),
    "mixture": lambda: mix(parts(), [1, 2, 3], 1).map(counted),
    "interleave": lambda: R(9).interleave(inner, 2).map(counted),
    "pack": lambda: R(9).map(counted).map(tokens).pack(6).map(lambda row: row["x"].sum()),
    "files": local_lines,
    **{
        f"concatenate {name}": lambda build=build: build().map(counted).random_map(draw, 3)
        for name, build in (CONCATENATES | HINTED_CONCATENATES).items()
        if name != "of files"
    },
}


def cached(name, folder):
    """The draws after the cache show the origins that it has stored."""
    return CACHED[name]().cache(folder / name.replace(" ", "_"), version="1").random_map(draw, 77)
