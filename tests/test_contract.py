"""The contract, for the core sources and operators. A new one is one more line."""

from dataclasses import replace

import numpy as np
import pytest
import reference

import infeed
from infeed import AUTOTUNE, Dataset, TensorSpec
from infeed.extend.testing import LENGTH, Case, Contract

WORDS = ["a", "", "é"]
FEATURES = {"n": infeed.FixedLenFeature((), "int64"), "v": infeed.VarLenFeature("float32")}


def source(make, rows):
    return Case(lambda _: make(), lambda _: rows, is_source=True)


def grouped(rows, size, collate=np.array):
    return reference.group(rows, [size], False, collate)


def ragged(number):
    return {"id": number, "v": np.arange(number % 4)}


def drawn(row, rng):
    return {**row, "draw": rng.integers(10**9)}


def shuffled(rows, size, seed):
    found = reference.shuffle(list(rows), size or len(rows), seed, 0)
    assert found != list(rows) or not found
    return found


def halves(rows):
    return [piece for batch in grouped(rows, 5) for piece in np.split(batch, [-(-len(batch) // 2)])]


def inner(number):
    return Dataset.range(number % 4)


def inner_rows(number):
    return np.arange(number % 4)


def on_files(folder):
    for index in range(3):
        with infeed.TFRecordWriter(folder / f"{index}.tfrecord{'.gz' * (index == 1)}") as writer:
            for record in range(4):
                writer.write(bytes([index] * record))
        (folder / f"{index}.txt").write_text("\r\n".join(WORDS * index))
    records = [bytes([index] * record) for index in range(3) for record in range(4)]
    names = [str(folder / f"{index}.txt") for index in range(3)]
    return {
        "list_files": source(lambda: Dataset.list_files(folder / "*.txt", seed=1), shuffled(names, None, 1)),
        "TFRecordDataset": source(lambda: infeed.TFRecordDataset(folder / "*.tfrecord*"), records),
        "TextLineDataset": source(lambda: infeed.TextLineDataset(names), WORDS * 3),
    }


IMAGES = np.arange(5 * 300).reshape(5, 20, 15)
CASES = {
    "range": source(lambda: Dataset.range(9, 0, -2), np.arange(9, 0, -2)),
    "from_tensor_slices": source(
        lambda: Dataset.from_tensor_slices((IMAGES, [[1], [], [2, 3], [4], [5]], list("abcde"))),
        list(zip(IMAGES, [np.array(v, int) for v in [[1], [], [2, 3], [4], [5]]], "abcde", strict=True)),
    ),
    "from_tensors": source(lambda: Dataset.from_tensors({"x": IMAGES}).repeat(3), [{"x": IMAGES}] * 3),
    "from_generator": source(lambda: Dataset.from_generator(lambda: iter(IMAGES)), IMAGES),
    "from_iterable": source(lambda: Dataset.from_iterable(IMAGES), IMAGES),
    "from_sequence": source(lambda: Dataset.from_sequence(IMAGES), IMAGES),
    "map": Case(lambda d: d.map(ragged), lambda rows: map(ragged, rows)),
    "map on threads": Case(lambda d: d.map(ragged, 3), lambda rows: map(ragged, rows)),
    "map batched": Case(lambda d: d.map(np.negative, batched=True), lambda rows: map(np.negative, rows)),
    "map stateful": Case(lambda d: d.map(ragged, stateful=True), lambda rows: map(ragged, rows)),
    "map with signature": Case(
        lambda d: d.map(int, output_signature=TensorSpec((), "uint8")), lambda rows: map(np.uint8, rows)
    ),
    "random_map": Case(
        lambda d: d.map(ragged).random_map(drawn, 0),
        lambda rows: reference.random_map(reference.source(map(ragged, rows), 0), drawn, 0),
    ),
    "filter": Case(lambda d: d.filter(lambda x: x % 3), lambda rows: [x for x in rows if x % 3]),
    "take_while": Case(lambda d: d.take_while(lambda x: x < 7), lambda rows: rows[:7]),
    "ignore_errors": Case(lambda d: d.ignore_errors(False), lambda rows: rows, may_hide_errors=True),
    "flat_map": Case(lambda d: d.flat_map(inner), lambda rows: reference.interleave(rows, inner_rows, 1, 1)),
    "interleave": Case(
        lambda d: d.interleave(inner, 3, 2), lambda rows: reference.interleave(rows, inner_rows, 3, 2)
    ),
    "parallel interleave": Case(
        lambda d: d.interleave(inner, 3, 1, AUTOTUNE), lambda rows: reference.interleave(rows, inner_rows, 3, 1)
    ),
    "sliding shuffle": Case(lambda d: d.shuffle(3, seed=0), lambda rows: shuffled(rows, 3, 0)),
    "stacked shuffles": Case(
        lambda d: d.shuffle(3, 0).shuffle(4, 1).shuffle(None, 2),
        lambda rows: shuffled(shuffled(shuffled(rows, 3, 0), 4, 1), None, 2),
    ),
    "full shuffle": Case(lambda d: d.repeat(2).shuffle(seed=0), lambda rows: shuffled(rows * 2, None, 0)),
    "batch": Case(lambda d: d.batch(3), lambda rows: grouped(rows, 3)),
    "batch with collate_fn": Case(lambda d: d.batch(3, collate_fn=sum), lambda rows: grouped(rows, 3, sum)),
    "padded_batch": Case(
        lambda d: d.map(ragged).padded_batch(3), lambda rows: grouped(map(ragged, rows), 3, reference.pad)
    ),
    "unbatch": Case(lambda d: d.batch(3).unbatch(), lambda rows: rows),
    "rebatch": Case(lambda d: d.batch(5).rebatch(3), lambda rows: grouped(rows, 3)),
    "rebatch with zeros": Case(
        lambda d: d.batch(5).rebatch([0, LENGTH]),
        lambda rows: [np.arange(0), *[np.array(rows), np.arange(0)] * bool(rows)],
    ),
    "rebatch replicas": Case(lambda d: d.batch(5).rebatch(num_replicas=2), halves),
    "take": Case(lambda d: d.take(5), lambda rows: rows[:5]),
    "skip": Case(lambda d: d.skip(1), lambda rows: rows[1:]),
    "repeat": Case(lambda d: d.filter(np.isfinite).repeat(2), lambda rows: rows * 2),
    "shard": Case(lambda d: d.shard(3, 1), lambda rows: rows[1::3]),
    "split": Case(
        lambda d: d.split([0.3, 0.7], 1)[1],
        lambda rows: reference.split_by_index(rows, 0.3, 1, 1),
        may_hide_errors=True,
    ),
    "split of a stream": Case(
        lambda d: d.filter(np.isfinite).split([0.3, 0.7], 1)[1].repeat(2),
        lambda rows: [x for x in rows if reference.place_in_split(int(x), 1) >= 0.3] * 2,
        may_hide_errors=True,
    ),
    "enumerate": Case(lambda d: d.enumerate(1), lambda rows: [(x + 1, x) for x in rows]),
    "zip": Case(
        lambda d: Dataset.zip({"a": d, "b": d.skip(2)}), lambda rows: [{"a": x - 2, "b": x} for x in rows[2:]]
    ),
    "concatenate": Case(lambda d: d.concatenate(d.take(2)), lambda rows: rows + rows[:2]),
    "prefetch": Case(lambda d: d.prefetch(2), lambda rows: rows),
    "parse_example": Case(
        lambda d: d.map(lambda n: infeed.encode_example({"n": n, "v": np.ones(n % 3)})).parse_example(FEATURES),
        lambda rows: [{"n": n, "v": np.ones(n % 3, np.float32)} for n in rows],
    ),
}
UNKNOWN_LENGTH = {
    "from_generator",
    "from_iterable",
    "filter",
    "take_while",
    "ignore_errors",
    "flat_map",
    "repeat",
    "split of a stream",
}
UNKNOWN_LENGTH |= {"interleave", "parallel interleave", "TFRecordDataset", "TextLineDataset"}


class TestContract(Contract):
    @pytest.fixture(params=[*CASES, "list_files", "TFRecordDataset", "TextLineDataset"])
    def case(self, request, tmp_path):
        case = CASES.get(request.param) or on_files(tmp_path)[request.param]
        return replace(case, has_length=request.param not in UNKNOWN_LENGTH)
