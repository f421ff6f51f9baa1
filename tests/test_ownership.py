"""A result that nobody else can reach is not copied. Every other one is."""

import weakref

import numpy as np
import pytest
import torch

from infeed import Dataset
from infeed.block.arrays import address_of

LARGE, ROWS = 1 << 14, 12
FORMS = {
    "bare": (lambda array: array, lambda row: row),
    "reshaped": (lambda array: array.reshape(2, -1), lambda row: row),
    "nested": (lambda array: (1, {"x": array}), lambda row: row[1]["x"]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stage", ["map", "generator", "collate_fn"])
def test_a_fresh_array_is_delivered_as_it_is(form, stage):
    (wrap, unwrap), addresses = FORMS[form], []

    def make(_):
        addresses.append(address_of(array := np.ones(LARGE)))
        return wrap(array)

    dataset = {
        "map": Dataset.range(ROWS).map(make),
        "generator": Dataset.from_generator(lambda: map(make, range(ROWS))),
        "collate_fn": Dataset.range(2 * ROWS).batch(2, collate_fn=make),
    }[stage]
    arrays = list(map(unwrap, dataset))
    assert all(array.flags.owndata or array.base.flags.owndata for array in arrays)
    assert list(map(address_of, arrays)) == addresses


# From a result: what the function keeps, and how it gets back to the memory.
HOLDS = {
    "itself": (lambda row: row["x"], lambda kept: kept),
    "its dict": (lambda row: row, lambda kept: kept["x"]),
    "a view": (lambda row: row["x"][:], lambda kept: kept),
    "a memoryview": (lambda row: row["x"].data, np.asarray),
    "a tensor": (lambda row: torch.from_numpy(row["x"]), lambda kept: kept),
    "a weak reference": (lambda row: weakref.ref(row["x"]), lambda kept: kept()),
}


@pytest.mark.parametrize("reshaped", [False, True])
@pytest.mark.parametrize("hold", HOLDS)
def test_an_array_that_the_function_can_still_reach_is_copied(hold, reshaped):
    (keep, reach), kept = HOLDS[hold], []

    def make(index):
        row = {"x": np.full(LARGE, index), "fresh": np.full(LARGE, index)}
        kept.append(keep(row))
        return row | {"x": row["x"].reshape(2, -1)} if reshaped else row

    rows = list(Dataset.range(ROWS).map(make))
    for memory in map(reach, kept):
        if memory is not None:
            memory[:] = -1
    assert all((row["x"] == index).all() for index, row in enumerate(rows))


def test_arrays_over_foreign_memory_and_repeated_arrays_are_copied():
    memory = bytearray(LARGE * 8)

    def make(index):
        np.frombuffer(memory, np.int64)[:] = index
        twice = np.full(LARGE, index)
        return np.frombuffer(memory, np.int64), twice, twice, np.full(LARGE, index)

    for index, (foreign, first, second, _) in enumerate(list(Dataset.range(ROWS).map(make))):
        assert (foreign == index).all() and not np.shares_memory(first, second)


@pytest.mark.parametrize(("width", "size"), [(LARGE, 3), (2, 40), (2, 3)])
def test_a_collate_fn_may_change_its_rows_even_if_it_runs_again(width, size):
    """It runs again, seeded, once it has drawn."""
    data, labels = np.zeros((6 * size + 2, width)), np.zeros((6 * size + 2, 2))

    def collate(rows):
        if len(rows) == 2:
            np.random.random()
        for row, label in rows:
            row += 1
            label += 1
        return tuple(map(np.stack, zip(*rows, strict=True)))

    batches = list(Dataset.from_tensor_slices((data, labels)).batch(size, collate_fn=collate))
    assert [len(rows) for rows, _ in batches] == [size] * 6 + [2]
    assert all((field == 1).all() for batch in batches for field in batch)
    assert not data.any() and not labels.any()
