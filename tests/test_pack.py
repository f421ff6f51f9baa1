import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, message, outcomes, plain

import infeed
from infeed import Dataset
from infeed.extend.testing import Case, Contract


def pair(number):
    return {"x": np.arange(number * 5 % 7) + number + 1, "a": np.full(number % 3, 0.5 + number, np.float32)}


def reference(inputs, limits, split=False, drop=False):
    def room():
        return {key: limit - sum(len(piece[key]) for piece in pieces) for key, limit in limits.items()}

    def close():
        row, left = {}, room()
        for key in limits:
            own = [piece[key] for piece in pieces]
            ids = [np.full(len(piece), number, np.int32) for number, piece in enumerate(own, 1)]
            positions = [np.arange(len(piece), dtype=np.int32) for piece in own]
            for suffix, parts in {"": own, "_segment_ids": ids, "_positions": positions}.items():
                row[key + suffix] = np.pad(np.concatenate(parts), (0, left[key]))
        rows.append(row)
        pieces.clear()

    rows, pieces = [], []
    for rest in inputs:
        while any(map(len, rest.values())):
            if not split and any(len(rest[key]) > left for key, left in room().items()):
                close()
            left = room()
            pieces.append({key: rest[key][: left[key]] for key in limits})
            rest = {key: rest[key][left[key] :] for key in limits}
            if (any if split else all)(size == 0 for size in room().values()):
                close()
    if pieces and not drop:
        close()
    return rows


class TestPack(Contract):
    @pytest.fixture(
        params=[(8, False, False), (4, True, False), (5, True, True)], ids=["whole", "split", "drop"]
    )
    def case(self, request):
        length, split, drop = request.param
        limits = {"x": length, "a": 3}
        return Case(
            lambda numbers: numbers.map(pair).pack(limits, split=split, drop_remainder=drop),
            lambda numbers: reference(map(pair, numbers), limits, split, drop),
            has_length=False,
        )


@pytest.mark.parametrize(("length", "split"), [(64, False), (16, True)])
@pytest.mark.parametrize("size", [5, 8192])
def test_many_rows_match_the_reference(length, split, size):
    rng = np.random.default_rng(0)
    fields = {key: [rng.integers(1, 99, n, np.int16) for n in rng.integers(0, 50, 300)] for key in "ba"}
    inputs = [{"b": b, "a": a} for b, a in zip(*fields.values(), strict=True)]
    with block_sizes(size):
        rows = list(Dataset.from_tensor_slices(fields).pack(length, split=split))
    assert plain(rows) == plain(reference(inputs, dict.fromkeys("ba", length), split))
    assert list(rows[0]) == ["b", "b_segment_ids", "b_positions", "a", "a_segment_ids", "a_positions"]


def test_a_long_input_is_cut_into_full_rows_with_keys_of_their_own():
    packed = Dataset.range(2).map(lambda n: {"x": np.arange(20_000) + n}).pack(128, split=True)
    rows = np.concatenate([row["x"][row["x_segment_ids"] > 0] for row in packed])
    assert rows.tolist() == [*range(20_000), *range(1, 20_001)]
    noisy = packed.random_map(lambda row, rng: rng.random(), seed=0)
    draws = list(noisy)
    assert len(set(draws)) == len(draws) == 313
    with block_sizes(3):
        assert list(noisy.iterator(epoch=0)) == draws


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(
    "bad", [{"x": [9] * 5}, {"x": 9}, {"x": "text"}, {"x": [[9]]}, {"y": [9]}, {"x": [9], "y": [9]}, [9]]
)
def test_a_bad_input_goes_alone(bad, size):
    def build():
        return Dataset.from_sequence([{"x": [1, 2]}, bad, bad, {"x": [3]}, {"x": [4, 5]}, bad]).pack(4)

    with block_sizes(size):
        found = [row if isinstance(row, type) else row["x"][2] for row in outcomes(iter(build()))]
        assert found == [ValueError, ValueError, [1, 2, 3, 0], ValueError, [4, 5, 0, 0]]
        assert_resumes_everywhere(build)


def test_a_long_input_is_named():
    with pytest.raises(ValueError, match=r"\['x'\] has length 3, above the packed length 2") as caught:
        list(Dataset.from_tensor_slices({"x": [[1], [1, 2, 3]]}).pack(2))
    assert "record 1" in message(caught.value)


@pytest.mark.parametrize("size", [1, 100])
def test_each_row_promotes_its_own_pieces(size):
    values = [np.int8([1]), [], np.int8([2]), [3], [0.5], [2**60 + 1], [0.5], [4, 5]]
    with block_sizes(size):
        rows = outcomes(iter(Dataset.from_sequence(values).map(lambda x: {"x": x}).pack(2)))
    assert [row if isinstance(row, type) else row["x"] for row in rows] == [
        plain(np.int8([1, 2])),
        plain(np.array([3, 0.5])),
        TypeError,
        plain(np.array([4, 5])),
    ]


def test_workers_share_each_batch():
    dataset = Dataset.range(60).map(pair).pack(8).batch(4)
    loaders = [infeed.distribute(dataset, num_workers=2, worker_index=index) for index in range(2)]
    steps = [np.concatenate([s.batch["x"][s.mask] for s in both]) for both in zip(*loaders, strict=True)]
    assert plain(steps) == plain([batch["x"] for batch in dataset])


@pytest.mark.parametrize(
    ("fields", "length", "text"),
    [
        ({"x": [[1]]}, 0, "at least 1"),
        ({"x": [[1]]}, 2**31, "at most"),
        ({"x": [[1]]}, {"y": 4}, r"lengths for \['y'\]"),
        ({"x": [[1]], "label": [1]}, 4, "'label'"),
        ({"x": [[1]], "x_positions": [[1]]}, 4, "already"),
        ([[1]], 4, "flat dict"),
    ],
)
def test_bad_arguments_are_refused_at_once(fields, length, text):
    with pytest.raises(ValueError, match=text):
        Dataset.from_tensor_slices(fields).pack(length)


@pytest.mark.parametrize("bins", [1, 16])
def test_large_blocks_are_the_same_when_threads_fill_them(bins):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 999, length, np.int16) for length in rng.integers(0, 4097, 2500)]
    packed = Dataset.from_tensor_slices({"x": rows}).pack(4096, bins=bins, padding_values=-2).batch(8)
    alone, threaded = (list(packed.with_options(infeed.Options(cpu_budget=cores))) for cores in (1, 4))
    found = []
    for batch, other in zip(alone, threaded, strict=True):
        assert all(np.array_equal(batch[key], other[key]) for key in batch)
        real = batch["x_segment_ids"] > 0
        assert (batch["x"][~real] == -2).all()
        found += np.split(batch["x"][real], np.flatnonzero(batch["x_positions"][real] == 0))[1:]
    assert sorted(row.tobytes() for row in found) == sorted(row.tobytes() for row in rows if len(row))


def test_rows_that_are_filled_ahead_keep_their_place_among_errors():
    lengths = np.random.default_rng(0).integers(1, 4097, 2000)
    lengths[[900, 1700]] = 5000
    rows = Dataset.from_tensor_slices({"x": [np.full(length, row) for row, length in enumerate(lengths)]})

    def first_values(inputs):
        iterator, found = iter(inputs.pack(4096, bins=8)), []
        while True:
            try:
                found.append(int(next(iterator)["x"][0]))
            except ValueError:
                found.append(None)
            except StopIteration:
                return found

    # Rows are not held back for an input that cannot be read by index.
    assert (found := first_values(rows)) == first_values(rows.filter(lambda _: True))
    assert found.count(None) == 2
