"""Values and iterables from other libraries, and odd ones."""

import dataclasses
import functools
import itertools
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import block_sizes, lists, message, outcomes, plain, restored

from infeed import AUTOTUNE, Dataset, TensorSpec
from infeed.plan import sizing


def of(*rows, **options):
    return Dataset.from_generator(lambda: iter(rows), **options)


@dataclasses.dataclass
class Box:
    value: int


class Ticker:
    """Goes on from where it is, in every pass."""

    def __init__(self, at=0, extra=None):
        self.at, self.extra = at, extra

    def __iter__(self):
        for _ in range(100 - self.at % 100):
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at, "extra": self.extra}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("done", [0, 1, 7])
def test_an_early_state_holds_where_the_iterable_began(done):
    iterator = iter(Dataset.from_iterable(Ticker(500)).shuffle(5, seed=0))
    list(itertools.islice(iterator, done))
    state, rest = iterator.state_dict(), lists(iterator)
    assert lists(restored(Dataset.from_iterable(Ticker()).shuffle(5, seed=0), state)) == rest


def test_a_state_that_is_not_plain_data_troubles_only_those_who_save():
    iterator = iter(Dataset.from_iterable(Ticker(extra=Path())))
    assert len(list(iterator)) == 100
    with pytest.raises(TypeError, match="Path"):
        iterator.state_dict()


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_is_whole_after_a_restore(shuffled):
    datasets = pytest.importorskip("datasets")

    def build():
        stream = datasets.Dataset.from_dict({"n": list(range(40))}).to_iterable_dataset(4)
        rows = Dataset.from_iterable(stream.shuffle(seed=0, buffer_size=8) if shuffled else stream)
        return rows.map(lambda row: row["n"]).repeat(2)

    iterator, again = iter(build()), build()
    list(itertools.islice(iterator, 12))
    assert lists(restored(again, iterator.state_dict())) == lists(iterator)
    assert sorted(again) == sorted([*range(40)] * 2)


def test_a_data_loaders_batches_keep_their_fields():
    loader = torch.utils.data.DataLoader(list(zip([0.5, 1.5], [3, 4], strict=True)), batch_size=2)
    assert outcomes(Dataset.from_iterable(loader).as_numpy_iterator()) == [
        (("float64", (2,), [0.5, 1.5]), ("int64", (2,), [3, 4]))
    ]


def test_reused_tensors_records_and_dataclasses_are_taken_in_time():
    tensor, records, box = torch.zeros(1), np.zeros(1, [("a", "i4")]), Box(0)

    def fill(number):
        tensor[0] = records["a"] = box.value = int(number)
        return [{"t": tensor}], records[0], box

    found = [(items[0]["t"][0], record["a"], each.value) for items, record, each in Dataset.range(12).map(fill)]
    assert found == [(n, n, n) for n in range(12)]


@pytest.mark.parametrize("source", [Dataset.from_sequence, Dataset.from_iterable, Dataset.from_tensor_slices])
def test_changing_an_object_never_changes_its_source(source):
    class Thing:
        value = 0

    things = [(Thing(), 1), (Thing(), 2)]
    for thing, _ in source(things):
        thing.value = 9
    assert [thing.value for thing, _ in things] == [0, 0]


def test_an_object_made_for_its_row_is_not_copied():
    class Lazy:
        def __deepcopy__(self, memo):
            raise AssertionError

    assert len(list(Dataset.from_generator(lambda: ((Lazy(), n) for n in range(20))))) == 20


def test_spawned_generators_belong_to_the_row_and_the_seed():
    def draws(seed):
        rows = Dataset.range(9).random_map(lambda _, rng: [rng.spawn(1)[0].random() for _ in "ab"], seed)
        return np.ravel(list(rows)).tolist()

    with block_sizes(2):
        small = draws(0)
    assert small == draws(0) and len({*small, *draws(1)}) == 36


def test_a_batched_map_neither_rounds_nor_confuses_fields():
    numbers = of(1, 1, 2**53 + 1, 2.5, 1)
    assert outcomes(iter(numbers.map(lambda column: column, batched=True))) == outcomes(iter(numbers))
    rows = {"a": np.zeros((3, 2)), "b": [[1, 2], [3], [4, 5, 6]]}
    both = Dataset.from_tensor_slices(rows).concatenate(
        Dataset.from_tensor_slices(dict(reversed(rows.items())))
    )
    assert [row["b"].tolist() for row in both.map(dict, batched=True)] == rows["b"] * 2


def test_a_frozen_exception_arrives_as_itself():
    @dataclasses.dataclass(frozen=True)
    class Refusal(Exception):
        code: int

    def refuse(number):
        raise Refusal(number)

    assert list(Dataset.range(2).map(refuse).ignore_errors(False)) == []
    with pytest.raises(Refusal) as caught:
        list(Dataset.range(2).map(refuse))
    assert "record 0" in message(caught.value)


def test_an_empty_list_takes_its_type_from_its_padding_or_its_siblings():
    assert lists(of([], ["a"]).padded_batch(1, [2], "-")) == [[["-", "-"]], [["a", "-"]]]
    assert lists(of([]).padded_batch(1, [1], 0.5)) == [[[0.5]]]
    assert list(Dataset.from_tensor_slices([["a"], []])) == [["a"], []]


def test_odd_dtypes_lose_nothing():
    days = [np.datetime64("2020-01-01"), np.datetime64("2020-01-01T01")]
    assert next(iter(of(*days).batch(2))).tolist() == np.array(days).tolist()
    assert next(iter(of(np.ma.array([1, 2], mask=[0, 1])).batch(1)))[0].mask.tolist() == [False, True]
    assert lists(of([np.uint64(2**63 + 1), np.int64(1)]).as_numpy_iterator()) == [[2**63 + 1, 1]]
    swapped, words = np.arange(400, dtype=">i4").reshape(4, 100), np.full((4, 40), "a" * 30, "T")
    assert plain(next(iter(Dataset.from_tensor_slices(swapped).batch(4)))) == plain(swapped.astype("int32"))
    for text in (words, words.tolist()):
        assert lists(Dataset.from_tensor_slices(text).batch(4)) == [words.tolist()]


def test_signatures_take_what_tf_data_takes():
    signature = (TensorSpec((), "string", name="text"), TensorSpec((), "int32"))
    assert outcomes(iter(of(["é", 1], output_signature=signature))) == [("é".encode(), ("int32", (), [1]))]
    odd = Dataset.range(9).filter(lambda number: number % 2)
    assert sorted(odd.shuffle(odd.cardinality())) == [1, 3, 5, 7]


def test_a_generator_stays_on_one_thread():
    def rows():
        connection = sqlite3.connect(":memory:")
        for number in range(30):
            yield connection.execute("select ?", [number]).fetchone()[0]

    with block_sizes(2):
        assert lists(Dataset.from_generator(rows).map(abs, 3)) == list(range(30))
        assert (
            len(list(Dataset.range(4).interleave(lambda _: Dataset.from_generator(rows), 2, 1, AUTOTUNE)))
            == 120
        )


def test_a_generator_that_fails_to_start_is_one_failed_row():
    rows = Dataset.range(3).flat_map(lambda n: Dataset.from_generator(lambda: range(2 // int(n - 1) + 3)))
    assert lists(rows.ignore_errors(False)) == [0, 0, 1, 2, 3, 4]


def test_an_interrupted_stateful_map_does_not_go_on_with_wrong_values():
    def interrupt(number):
        raise KeyboardInterrupt

    iterator = iter(Dataset.range(3).map(interrupt, stateful=True))
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(RuntimeError, match="cannot go back"):
        next(iterator)


def test_a_few_long_rows_do_not_make_a_vast_block():
    rows = [np.ones(100_000 if n > 20_000 and n % 64 == 0 else 1, np.int32) for n in range(21_000)]
    for batch in Dataset.from_tensor_slices(rows).padded_batch(64):
        assert batch.base.nbytes <= 4 * sizing.BLOCK_BYTES


def test_a_small_row_that_is_kept_keeps_nothing_else():
    assert all(row.base is None for row in Dataset.from_tensors(np.ones(100)).repeat(50))


def test_large_arguments_and_long_chains_cost_what_their_rows_do():
    assert lists(Dataset.range(10**12).shard(10**10, 1).take(2)) == [1, 10**10 + 1]
    assert lists(Dataset.range(3).interleave(Dataset.range, 10**9)) == [0, 0, 1]
    assert len(list(functools.reduce(Dataset.concatenate, [Dataset.range(1)] * 300))) == 300
    chain = functools.reduce(lambda d, _: d.shuffle(9, 0), range(25), Dataset.range(3))
    assert sorted(functools.reduce(lambda d, _: d.batch(2).unbatch(), range(25), chain)) == [0, 1, 2]
