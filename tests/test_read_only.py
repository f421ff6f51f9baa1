"""Large rows reach a NumPy-only function without a copy, and no function can change the source."""

from functools import partial

import numpy as np
import pytest
import torch

from infeed import Dataset
from infeed.ops.map.read_only import uses_only_numpy

MEAN, SEEN = np.ones(3), []


def source():
    return np.arange(40, dtype=np.float32)[:, None].repeat(1 << 14, axis=1)


def address(row):
    return row.__array_interface__["data"][0]


def helper(row):
    return np.clip(row, 0, 1) - MEAN[0]


def guarded(row):
    try:
        row += 1
    except ValueError:
        return


@pytest.mark.parametrize(
    "function",
    [
        np.stack,
        len,
        helper,
        lambda row: helper(row)[0] > 0,
        partial(np.sum, axis=0),
        lambda r: [x + 1 for x in r],
    ],
)
def test_plain_numpy_is_recognised(function):
    assert uses_only_numpy(function, True)


@pytest.mark.parametrize(
    "function",
    [
        torch.from_numpy,
        lambda row: torch.from_numpy(row).add_(1),
        lambda row, convert=torch.as_tensor: convert(row),
        lambda row: SEEN.append(row),
        lambda row: row + np.random.rand(),
        lambda row: row.ctypes,
        address,
        lambda row: (part for part in row),
        guarded,
        partial(lambda convert, row: convert(row), torch.as_tensor),
    ],
)
def test_anything_else_gets_copies(function):
    assert not uses_only_numpy(function, True)


def test_a_stateful_function_with_arrays_gets_copies():
    assert not uses_only_numpy(helper, False)


def late_writer(row):
    if row[0] == 30:
        row += 0.5
    return row


def torch_writer(row):
    if row[0] == 30:
        torch.from_numpy(row).add_(0.5)
    return row


def scatter_writer(row):
    np.add.at(row, np.flatnonzero(row == 30), 0.5)
    return row


@pytest.mark.parametrize(
    "writer", [late_writer, torch_writer, scatter_writer, lambda row: np.add(row, (row == 30) / 2, row)]
)
@pytest.mark.parametrize("stage", ["map", "random_map", "stateful", "filter", "collate"])
def test_a_function_that_writes_changes_only_its_own_row(stage, writer):
    rows = Dataset.from_tensor_slices(data := source())
    batches = {
        "map": lambda: rows.map(writer).batch(4),
        "random_map": lambda: rows.random_map(lambda row, _: writer(row)).batch(4),
        "stateful": lambda: rows.map(writer, stateful=True).batch(4),
        "filter": lambda: rows.filter(lambda row: writer(row)[0] >= 0).batch(4),
        "collate": lambda: rows.batch(4, collate_fn=lambda group: np.stack([writer(row) for row in group])),
    }[stage]()
    wanted = source()
    wanted[30] += 0.5 * (stage != "filter")
    for _ in range(2):
        assert np.array_equal(np.concatenate(list(batches)), wanted)
    assert np.array_equal(data, source())


@pytest.mark.parametrize("stage", ["map", "collate"])
def test_a_row_that_is_handed_on_belongs_to_its_receiver(stage):
    rows = Dataset.from_tensor_slices({"x": (data := source())})
    results = list(rows.map(lambda row: row) if stage == "map" else rows.batch(1, collate_fn=lambda g: g[0]))
    for row in results:
        row["x"] += 1
    assert np.array_equal(data, source()) and np.array_equal([row["x"] for row in results], data + 1)


def test_the_function_sees_the_source_itself():
    data = source()
    rows = Dataset.from_tensor_slices(data)
    assert all(rows.map(lambda row: np.shares_memory(row, data)))
    assert len(list(rows.filter(lambda row: np.shares_memory(row, data)))) == len(data)
    assert all(rows.batch(4, collate_fn=lambda group: np.shares_memory(group[0], data)))


def test_draws_are_the_same_after_a_failed_attempt():
    def noisy(row, rng):
        noise = rng.random()
        row += noise
        return row[0]

    rows = Dataset.from_tensor_slices(source())
    found = list(rows.random_map(noisy, seed=1).iterator(epoch=0))
    assert found == list(rows.random_map(lambda row, rng: (row + rng.random())[0], seed=1).iterator(epoch=0))


def test_a_real_error_stays_at_its_row():
    rows = Dataset.from_tensor_slices(source()).map(lambda row: 1 // (int(row[0]) - 7)).ignore_errors()
    assert list(rows) == [1 // (n - 7) for n in range(40) if n != 7]


@pytest.mark.parametrize(
    "odd", [np.arange(3), np.arange(8)[::2], np.arange(4.0), np.zeros((2, 2), int), np.array(1), [1, 2], "text"]
)
def test_a_list_of_small_arrays_is_copied_at_once_whatever_lies_among_them(odd):
    items = [np.arange(4) + n for n in range(100)]
    items[70] = odd
    found = list(Dataset.from_sequence(items))
    assert all(
        np.array_equal(a, b) and np.asarray(a).dtype == np.asarray(b).dtype
        for a, b in zip(found, items, strict=True)
    )
    found[5] += 1
    assert items[5].tolist() == [5, 6, 7, 8]


def test_a_large_record_stays_a_scalar():
    rows = Dataset.from_tensor_slices(np.zeros(2, [("a", "f8", 9000)]))
    assert list(rows.map(lambda row: type(row) is np.void, stateful=True)) == [True, True]


def adds_in_place(rows):
    rows += 1
    return rows


def unlocks(rows):
    rows.setflags(write=True)
    return adds_in_place(rows)


@pytest.mark.parametrize("function", [lambda rows: rows + 1, adds_in_place, unlocks])
@pytest.mark.parametrize("step", [1, 3])
def test_a_batched_function_changes_neither_the_source_nor_earlier_results(function, step):
    rows = Dataset.from_tensor_slices(data := source()).shard(step, 0).map(function, batched=True)
    for _ in range(2):
        found = list(rows)
        assert np.array_equal(found, source()[::step] + 1)
        found[3] += 1
    assert np.array_equal(data, source())


def test_a_batched_function_sees_the_source_itself_and_its_result_is_not_copied():
    data, made = source(), []
    rows = Dataset.from_tensor_slices(data)
    assert any(rows.map(lambda x: np.full(len(x), np.shares_memory(x, data)), batched=True))

    def doubled(x):
        result = 2 * x
        made.append(address(result))
        return result

    assert any(address(batch) in made for batch in list(rows.map(doubled, batched=True).batch(4)))


def test_a_batched_function_may_reuse_its_buffer_or_hand_on_its_input():
    data, buffer = source(), source()
    rows = Dataset.from_tensor_slices(data)
    for function in (lambda x: x, lambda x: np.add(x, 0, out=buffer[: len(x)])):
        found = list(rows.map(function, batched=True))
        for row in found:
            row += 1
        assert np.array_equal(found, source() + 1) and np.array_equal(data, source())


@pytest.mark.parametrize("shape", [(10, 4, -1), (10, -1, 2), (40, -1)])
def test_slices_of_a_large_row_belong_to_their_receiver(shape):
    data = source()
    rows = Dataset.from_tensor_slices(data.reshape(shape)).flat_map(Dataset.from_tensor_slices)
    for size in (4096, 1 << 20):
        batches = list(rows.batch(size))
        for batch in batches:
            batch += 1
        assert np.array_equal(np.concatenate(batches).reshape(40, -1), source() + 1)
    assert np.array_equal(data, source())


@pytest.mark.parametrize("made", [lambda row: row + 1, lambda row: torch.from_numpy(row + 1)])
def test_large_results_come_from_a_cache_unchanged(made):
    rows = Dataset.from_tensor_slices(source()).map(made).cache()
    for _ in range(3):
        found = list(rows)
        assert {type(row) for row in found} == {type(made(source()[0]))}
        assert np.array_equal(np.stack(found), source() + 1)
        for row in found:
            row += 1


def in_object_array(row):
    result = np.empty(2, "O")
    result[0] = result[1] = row
    return result


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(lambda row: np.ma.array(row), np.ma.getdata), (in_object_array, lambda result: result[0])],
)
@pytest.mark.parametrize("stage", ["map", "batched", "collate"])
def test_no_view_of_the_source_hides_in_a_result(stage, wrap, unwrap):
    rows = Dataset.from_tensor_slices(data := source())
    results = {
        "map": lambda: rows.map(wrap),
        "batched": lambda: rows.map(lambda x: [wrap(row) for row in x], batched=True),
        "collate": lambda: rows.batch(1, collate_fn=lambda group: wrap(group[0])),
    }[stage]()
    found = list(map(unwrap, results))
    assert np.array_equal(found, source())
    assert all(row.flags.writeable and not np.shares_memory(row, data) for row in found)
