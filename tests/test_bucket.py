import bisect
import json

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, lists, message, outcomes, plain, restored

import infeed
from infeed import Dataset
from infeed.extend.testing import Case, Contract
from infeed.ops.bucket import waiting


def sequence(number):
    return np.full(number * 5 % 7, number + 1)


def reference(rows, boundaries, sizes, to_boundary=False, drop=False):
    def padded(bucket):
        group = buckets.pop(bucket)
        width = boundaries[bucket] - 1 if to_boundary else max(map(len, group))
        return np.stack([np.pad(row, (0, width - len(row))) for row in group])

    buckets, batches = {}, []
    for row in rows:
        bucket = bisect.bisect_right(boundaries, len(row))
        buckets.setdefault(bucket, []).append(row)
        if len(buckets[bucket]) == sizes[bucket]:
            batches.append(padded(bucket))
    return batches + ([] if drop else [padded(bucket) for bucket in sorted(buckets)])


class TestBucket(Contract):
    @pytest.fixture(params=[(False, False), (True, False), (False, True)], ids=["plain", "boundary", "drop"])
    def case(self, request):
        to_boundary, drop = request.param
        arguments = [2, 5, 8], [3, 2, 2, 1]
        return Case(
            lambda numbers: numbers.map(sequence).bucket_by_sequence_length(
                len, *arguments, pad_to_bucket_boundary=to_boundary, drop_remainder=drop
            ),
            lambda numbers: reference(map(sequence, numbers), *arguments, to_boundary, drop),
            has_length=False,
        )


@pytest.mark.parametrize("to_boundary", [False, True])
@pytest.mark.parametrize("size", [7, 8192])
def test_many_rows_come_in_the_reference_order(size, to_boundary):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 99, length) for length in rng.integers(0, 40, 1500)]
    arguments = [3, 10, 11, 40], [5, 16, 4, 33, 2]
    dataset = Dataset.from_tensor_slices(rows).bucket_by_sequence_length(
        len, *arguments, pad_to_bucket_boundary=to_boundary
    )
    with block_sizes(size):
        assert lists(dataset) == lists(reference(rows, *arguments, to_boundary))


def test_fields_shapes_and_padding_values():
    fields = {"x": [[1], [2, 3], [4, 5, 6]], "pair": np.ones((3, 2), np.int8), "name": ["a", "b", "c"]}
    dataset = Dataset.from_tensor_slices(fields).bucket_by_sequence_length(
        lambda row: len(row["x"]), [3, 5], [2, 2, 2], None, {"x": -1}, True, padding_side="left"
    )
    assert [{key: value.tolist() for key, value in batch.items()} for batch in dataset] == [
        {"x": [[-1, 1], [2, 3]], "pair": [[1, 1], [1, 1]], "name": ["a", "b"]},
        {"x": [[-1, 4, 5, 6]], "pair": [[1, 1]], "name": ["c"]},
    ]


def test_a_tuple_is_unpacked_and_the_function_cannot_change_it():
    def length(row, label):
        row[...] = 0
        return len(row) + 0.5

    dataset = Dataset.from_tensor_slices(([[1], [2, 3], [4]], [7, 8, 9]))
    assert list(map(lists, dataset.bucket_by_sequence_length(length, [2], [2, 2]))) == [
        [[[1], [4]], [7, 9]],
        [[[2, 3]], [8]],
    ]


ROWS = [[1], [2, 2], [3, 3, 3], [4], [5, 5, 5, 5, 5], [6, 6], [7], [8, 8, 8]]


def _fail_on_two(row):
    if row[0] == 2:
        raise KeyError("two")
    return len(row)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (len, {"padded_shapes": [2]}, [[1, 2], ValueError, ValueError, [4, 6], ValueError, [7]]),
        (len, {"no_padding": True}, [ValueError, [1, 4], ValueError, ValueError, [3, 8], [6]]),
        (len, {"pad_to_bucket_boundary": True}, [[1, 2], ValueError, [4, 6], [3, 8], [7]]),
        (_fail_on_two, {}, [KeyError, [1, 4], [6, 7], [3, 8], [5]]),
        (lambda row: "long", {}, [TypeError] * 8),
    ],
)
def test_a_bad_row_goes_alone(function, options, expected, size):
    def build():
        boundaries = [3, 6] if "no_padding" in options or "padded_shapes" in options else [3, 5]
        rows = Dataset.from_tensor_slices(ROWS)
        return rows.bucket_by_sequence_length(function, boundaries, [2, 2, 2], **options).map(lambda b: b[:, 0])

    with block_sizes(size):
        found = [row if isinstance(row, type) else row[2] for row in outcomes(iter(build()))]
        assert sorted(found, key=repr) == sorted(expected, key=repr)
        with block_sizes(50):
            assert found == [row if isinstance(row, type) else row[2] for row in outcomes(iter(build()))]
        assert_resumes_everywhere(build)


def test_resumes_at_poison_rows_with_several_fields():
    def build():
        rows = Dataset.range(20).map(lambda n: {"x": sequence(n), "n": n if n % 3 else {}[n]})
        return rows.bucket_by_sequence_length(lambda row: len(row["x"]), [3], [2, 3])

    assert outcomes(iter(build())).count(KeyError) == 7
    assert_resumes_everywhere(build)


def test_a_row_beyond_the_boundaries_is_named():
    dataset = Dataset.from_tensor_slices(ROWS).bucket_by_sequence_length(
        len, [5], [9, 9], pad_to_bucket_boundary=True, name="buckets"
    )
    with pytest.raises(ValueError, match="length 5") as caught:
        list(dataset)
    assert "record 4" in message(caught.value) and "'buckets'" in message(caught.value)


@pytest.mark.parametrize("source", ["shuffle", "generator"])
def test_resumes_across_long_gaps(monkeypatch, source):
    monkeypatch.setattr(waiting, "_LONG_GAP", 1)
    monkeypatch.setattr(waiting, "_SHUFFLE_REPLAY", 0)

    def build():
        numbers = (
            Dataset.range(40).shuffle(4, seed=1)
            if source == "shuffle"
            else Dataset.from_iterable(iter(range(40)))
        )
        return numbers.map(sequence).bucket_by_sequence_length(len, [1, 6], [4, 3, 9])

    with block_sizes(3):
        assert_resumes_everywhere(build)


def test_a_stray_row_does_not_make_a_restore_read_everything(monkeypatch):
    monkeypatch.setattr(waiting, "_LONG_GAP", 100)
    seen = []

    def build():
        rows = Dataset.range(5000).map(lambda n: seen.append(n) or np.full(9 if n == 3 else 1, n))
        return rows.bucket_by_sequence_length(len, [5], [100, 2])

    iterator = iter(build())
    outcomes(iterator, 45)
    state, rest = iterator.state_dict(), outcomes(iterator)
    seen.clear()
    assert len(json.dumps(state)) < 700
    assert outcomes(restored(build(), state)) == rest and rest[-1] == plain(np.full((1, 9), 3))
    assert len(seen) < 600


def test_workers_share_each_batch():
    dataset = Dataset.range(50).map(sequence).bucket_by_sequence_length(len, [3], [6, 4])
    loaders = [infeed.distribute(dataset, num_workers=2, worker_index=index) for index in range(2)]
    steps = [np.concatenate([step.batch[step.mask] for step in pair]) for pair in zip(*loaders, strict=True)]
    assert lists(steps) == lists(dataset)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((len, [3], [2]), ValueError, "need 2 bucket_batch_sizes"),
        ((len, [3, 2], [1, 1, 1]), ValueError, "ascend"),
        ((len, [3], [2, 0]), ValueError, "at least 1"),
        ((len, [2.5], [2, 2]), TypeError, "integer"),
        (("x", [3], [2, 2]), TypeError, "callable"),
        ((len, [3], [2, 2], None, 0.5), TypeError, "padding value"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, text):
    with pytest.raises(error, match=text):
        Dataset.from_tensor_slices(ROWS).bucket_by_sequence_length(*arguments)
