"""`window`, `batch(shift=)`, `group_by_window`, and batches by index."""

import collections
import itertools
import json
import pickle
import random

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, lists, outcomes, plain

import infeed
from infeed import Dataset, DatasetSpec, TensorSpec
from infeed.extend.testing import Case, Contract
from infeed.ops.interleave.inner import Inner
from infeed.ops.window.interleaved import WindowDatasets


def sliding(rows, size, shift, stride=1, drop=False):
    found = [rows[start::stride][:size] for start in range(0, len(rows), shift)]
    return [np.array(window) for window in found if len(window) == size or not drop]


def by_key(rows, key_of, size):
    waiting = {}
    for row in rows:
        waiting.setdefault(key := key_of(row), []).append(row)
        if len(waiting[key]) == size:
            yield key, waiting.pop(key)
    yield from sorted(waiting.items())


def as_array(window):
    return np.array(list(window))


def third(x):
    return x % 3 - 1


CASES = {
    "window": Case(lambda d: d.window(3, 2, 2).map(as_array), lambda rows: sliding(rows, 3, 2, 2)),
    "window, shuffled and read": Case(
        lambda d: d.window(2).shuffle(3, 0).interleave(lambda w: w, 2), list, any_order=True, has_length=False
    ),
    "window to batches": Case(
        lambda d: d.window(3, 1).flat_map(lambda w: w.batch(3, True)),
        lambda rows: sliding(rows, 3, 1, drop=True),
        has_length=False,
    ),
    "window to rows": Case(
        lambda d: d.window(3, 2).flat_map(lambda w: w.skip(1)),
        lambda rows: [row for window in sliding(rows, 3, 2) for row in window[1:]],
        has_length=False,
    ),
    "window to filtered rows": Case(
        lambda d: d.window(3, 2).flat_map(lambda w: w.filter(third)),
        lambda rows: [row for window in sliding(rows, 3, 2) for row in window if third(row)],
        has_length=False,
    ),
    "window to pairs": Case(
        lambda d: d.window(5, 2).flat_map(
            lambda w: Dataset.zip(w.shard(2, 0), w.take(4).batch(2).map(np.negative))
        ),
        lambda rows: [
            pair for w in sliding(rows, 5, 2) for pair in zip(w[::2], sliding(-w[:4], 2, 2), strict=False)
        ],
        has_length=False,
    ),
    "batch with shift": Case(lambda d: d.batch(4, shift=2), lambda rows: sliding(rows, 4, 2)),
    "batch with gaps": Case(lambda d: d.batch(1, True, shift=4), lambda rows: sliding(rows, 1, 4)),
    "group to batches": Case(
        lambda d: d.group_by_window(third, lambda _, w: w.batch(3), 3),
        lambda rows: [np.array(window) for _, window in by_key(rows, third, 3)],
        has_length=False,
    ),
    "group to rows": Case(
        lambda d: d.group_by_window(third, lambda key, w: w.map(lambda x: (key, x)), 2),
        lambda rows: [(key, x) for key, window in by_key(rows, third, 2) for x in window],
        has_length=False,
    ),
    "shuffled batches": Case(lambda d: d.batch(3).shuffle(seed=0), lambda rows: sliding(rows, 3, 3), True),
    "shuffled sliding batches": Case(
        lambda d: d.batch(3, shift=1).shuffle(seed=0), lambda rows: sliding(rows, 3, 1), True
    ),
    "shuffled windows": Case(
        lambda d: d.window(2, 1, 2).shuffle(seed=0).map(as_array), lambda rows: sliding(rows, 2, 1, 2), True
    ),
}


class TestContract(Contract):
    @pytest.fixture(params=CASES)
    def case(self, request):
        return CASES[request.param]


def failing(bad):
    return Dataset.range(12).map(lambda x: {}[x] if x in bad else x)


@pytest.mark.parametrize("arguments", [(3, 1, 1), (2, 5, 1), (2, 2, 3), (4, 4, 1)])
@pytest.mark.parametrize("bad", [(0, 3, 4), (2, 7, 11)])
def test_failed_rows_take_no_place_and_arrive_once(arguments, bad):
    def build():
        return failing(bad).window(*arguments).flat_map(lambda w: w.batch(9))

    found, good = outcomes(iter(build())), [x for x in range(12) if x not in bad]
    assert [row for row in found if row is not KeyError] == plain(sliding(good, *arguments))
    assert found.count(KeyError) == 3
    assert_resumes_everywhere(build)


def test_a_function_that_only_batches_is_called_once_for_each_size():
    sizes = []
    dataset = Dataset.range(500).window(3, 1).flat_map(lambda w: sizes.append(len(w)) or w.batch(len(w)))
    assert lists(dataset) == lists(sliding(range(500), 3, 1))
    assert sorted(sizes) == [1, 2, 3]


def test_a_function_that_looks_at_its_rows_is_called_for_each_window():
    dataset = Dataset.range(6).window(2).flat_map(lambda w: w.batch(2 if next(iter(w)) != 2 else 1))
    assert lists(dataset) == [[0, 1], [2], [3], [4, 5]]


def test_a_map_that_keeps_its_window_gets_the_right_one():
    dataset = Dataset.range(6).window(2).flat_map(lambda w: w.map(lambda x: x * sum(w)))
    assert list(dataset) == [0, 1, 10, 15, 36, 45]


def test_a_map_that_fails_in_a_window_loses_only_its_row():
    def build():
        return Dataset.range(12).window(3).flat_map(lambda w: w.map(lambda x: {}[x] if x == 7 else x).batch(2))

    assert lists(build().ignore_errors(False)) == [[0, 1], [2], [3, 4], [5], [6, 8], [9, 10], [11]]
    assert_resumes_everywhere(build)


def test_a_function_may_return_another_window():
    other = next(iter(Dataset.range(7, 9).window(2)))
    assert lists(Dataset.range(4).window(2).flat_map(lambda _: other.batch(2))) == [[7, 8]] * 2


def test_hints_between_window_and_flat_map_keep_the_state():
    def build(hint):
        return hint(Dataset.range(9).window(3, 1)).flat_map(lambda w: w)

    first, second = iter(build(lambda d: d)), iter(build(lambda d: d.prefetch(2)))
    outcomes(first, 4)
    second.load_state_dict(first.state_dict())
    assert list(first) == list(second)


def test_rows_that_do_not_stack_fail_alone_in_a_window_and_with_their_batch_under_shift():
    rows = Dataset.from_tensor_slices([[1], [2], [3, 3], [4], [5]])
    assert lists(rows.window(2, 1, 1, True).flat_map(lambda w: w.batch(2)).ignore_errors(False)) == [
        [[1], [2]],
        [[2]],
        [[3, 3]],
        [[4], [5]],
    ]
    assert [row is ValueError for row in outcomes(iter(rows.batch(2, True, shift=1)))] == [0, 1, 1, 0]
    padded = rows.window(2, 2).flat_map(lambda w: w.padded_batch(2, padding_values=-1))
    assert lists(padded) == [[[1], [2]], [[3, 3], [4, -1]], [[5]]]


def test_windows_follow_the_nesting_of_their_own_rows():
    rows = Dataset.from_generator(lambda: [(1, 2), (3, 4), {"a": 5}, {"a": 6}])
    for size in (1, 100):
        with block_sizes(size):
            (left, right), named = rows.window(2)
        assert (list(left), list(right), list(named["a"])) == ([1, 3], [2, 4], [5, 6])


def test_a_window_is_a_dataset_with_a_spec_a_length_and_only_its_own_rows():
    windows = Dataset.from_tensor_slices({"x": np.zeros((50_000, 2), np.float32)}).window(3)
    assert windows.element_spec == {"x": DatasetSpec(TensorSpec((2,), "float32"))}
    window = next(itertools.islice(windows, 300, None))["x"]
    assert (len(window), window.element_spec) == (3, TensorSpec((2,), "float32"))
    assert len(data := pickle.dumps(window)) < 4000
    assert lists(pickle.loads(data)) == lists(window) == [[0, 0]] * 3


def test_overlapping_windows_share_no_objects_and_no_random_draws():
    rows = Dataset.range(3).map(lambda x: {"tags": {int(x)}})
    first, second, _ = rows.batch(2, shift=1)
    first["tags"][1].add(9)
    assert second["tags"].tolist() == [{1}, {2}]
    draws = Dataset.range(9).window(3, 1).flat_map(lambda w: w).random_map(lambda _, rng: rng.random(), 0)
    assert len(set(draws)) == 24


def test_values_keep_their_types_in_windows():
    rows = Dataset.from_sequence([collections.UserDict(ids=[1, 2], n=3), collections.UserDict(ids=[4], n=5)])
    shown = rows.window(2).flat_map(lambda w: Dataset.zip(w["ids"], w["n"]).map(lambda *pair: repr(pair)))
    assert list(shown) == ["([1, 2], 3)", "([4], 5)"]
    grouped = rows.group_by_window(lambda _: 0, lambda _, w: w.map(lambda row: type(row).__name__), 2)
    assert list(grouped) == ["UserDict"] * 2
    lists_ = Dataset.range(2).map(lambda x: [int(x)]).batch(2, shift=1, collate_fn=repr)
    assert lists(lists_.batch(2)) == lists(lists_[:].batch(2)) == [["[[0], [1]]", "[[1]]"]]


def test_draws_from_the_global_generators_are_the_same_in_bulk_and_one_by_one():
    def noisy(window):
        return window.map(lambda _: random.random()).map(lambda x: (x, random.random())).batch(2)

    def looks(window):
        next(iter(window))
        return noisy(window)

    first, second = (iter(Dataset.range(8).window(3, 1).flat_map(each)) for each in (noisy, looks))
    draws = [np.hstack(list(map(np.hstack, each))) for each in (first, second)]
    assert draws[0].tolist() == draws[1].tolist() and len(set(draws[0])) == 42


def pairs(x):
    return x, str(x)


INNER = {
    "batches": lambda d: d.window(4, 1).interleave(lambda w: w.batch(3), 4),
    "empty at times": lambda d: d.window(4, 1, 2).shuffle(90, 0).flat_map(lambda w: w.skip(1).batch(3, True)),
    "rows, in parallel": lambda d: d.window(3, 2).interleave(lambda w: w.shard(2, 0), 3, 2, 2),
    "zipped": lambda d: d.map(pairs).window(3, 1).interleave(lambda x, y: Dataset.zip(x.batch(2), y), 2),
    "mapped": lambda d: d.window(3, 1).interleave(lambda w: w.batch(2).map(lambda x: x.__iadd__(1)), 2),
    "repeated": lambda d: d.take(30).window(3, 1).repeat(2).flat_map(lambda w: w.take(2)),
}
NOT_IN_BULK = {
    "misfits": lambda d: d.map(lambda x: [x] * (1 + (x == 40))).window(3, 1).interleave(lambda w: w.batch(3)),
    "padded": lambda d: d.window(3, 1).interleave(lambda w: w.padded_batch(2), 2),
    "maps within": lambda d: d.window(3, 1).interleave(lambda w: w.map(lambda _: random.random()).batch(2), 2),
}


@pytest.mark.parametrize("name", INNER | NOT_IN_BULK)
def test_datasets_of_windows_give_the_same_rows_draws_and_states_in_bulk(name, monkeypatch):
    def run():
        rows = (INNER | NOT_IN_BULK)[name](Dataset.range(70)).ignore_errors(False)
        iterator = iter(rows.map(lambda *row: (row, random.random())))
        return [(repr(row), json.loads(iterator.state_dict()["infeed"])["position"]) for row in iterator]

    streams, stream = [], Inner.stream
    monkeypatch.setattr(Inner, "stream", lambda *arguments: streams.append(1) or stream(*arguments))
    in_bulk, count = run(), len(streams)
    monkeypatch.setattr(WindowDatasets, "__call__", lambda *_: [])
    assert run() == in_bulk
    assert name in NOT_IN_BULK or "parallel" in name or count < (len(streams) - count) / 3


def test_a_function_that_draws_is_called_for_each_window():
    def build():
        return Dataset.range(60).window(3).flat_map(lambda w: w.take(random.randint(1, 3)).batch(3))

    assert set(map(len, build())) == {1, 2, 3}
    assert_resumes_everywhere(build, every=5)


def test_unseeded_shuffles_in_a_window_resume():
    assert_resumes_everywhere(lambda: Dataset.range(9).window(4).flat_map(lambda w: w.shuffle(4)))


def test_collate_fn_gets_each_sliding_batch():
    assert list(Dataset.range(4).batch(2, shift=1, collate_fn=sum)) == [1, 3, 5, 3]


def test_a_buffer_over_batches_keeps_sliding():
    """Were batches seekable, a buffer that holds them all would permute them, in another order."""
    batches = Dataset.range(40).batch(2)
    assert lists(batches.shuffle(50, 1)) == lists(batches.filter(lambda _: True).shuffle(50, 1))


@pytest.mark.parametrize(
    "build",
    [
        lambda d: d.batch(4).shuffle(seed=0),
        lambda d: d.batch(4)[::-2],
        lambda d: d.batch(4, shift=1).shuffle(seed=0),
        lambda d: d.window(3, 1, 1, True).flat_map(lambda w: w.batch(3)).batch(4),
        lambda d: d.group_by_window(third, lambda _, w: w.batch(4), 4),
    ],
)
def test_workers_together_give_the_batches(build):
    loaders = [infeed.distribute(build(Dataset.range(22)), num_workers=2, worker_index=i) for i in range(2)]
    found = [
        [row for step in steps for row in step.batch[step.mask].tolist()]
        for steps in zip(*loaders, strict=True)
    ]
    assert found == lists(build(Dataset.range(22)))


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda d: d.window(0), ValueError, "size must be at least 1"),
        (lambda d: d.batch(2, shift=0), ValueError, "shift must be at least 1"),
        (lambda d: d.window(2).flat_map(list), TypeError, "must return a Dataset"),
        (lambda d: d.group_by_window(third, None), ValueError, "either window_size or"),
        (
            lambda d: d.group_by_window(str, lambda _, w: w, 2).ignore_errors(),
            TypeError,
            "key_func must return",
        ),
        (lambda d: d.group_by_window(int, lambda _, w: w, None, int), ValueError, "for key 0 it gave 0"),
    ],
)
def test_mistakes(build, error, text):
    with pytest.raises(error, match=text):
        list(build(Dataset.range(5)))
